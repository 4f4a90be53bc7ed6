"""From the description of a row job to its blocks, and from their tally to the summary."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

from xentcli.backends.protocol import RowMath
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger, Work
from xentcli.ops.context import Context
from xentcli.ops.operation import Procedure
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.outputs import RowOutput, open_sink
from xentcli.ops.rows.piece import Piece
from xentcli.ops.rows.plan import cut_piece
from xentcli.ops.rows.providers import Stored
from xentcli.ops.rows.statistic import Findings, Statistic, Tally
from xentcli.ops.rows.work import RowWork
from xentcli.options.rows import RowOptions
from xentcli.stores.boxes import replaced
from xentcli.stores.io.writing import write_ends

# Does all the blocks of a work, and returns their merged partial.
Runner: TypeAlias = Callable[[Work], Any]


class FirstPass(ABC):
    """Reads some of the inputs before the job proper, to warn of them or to find one of its constants."""

    @abstractmethod
    def run(self, work: RowWork, context: Context, runner: Runner) -> Mapping[str, Any]:
        """Returns the fields of `RowMath` that change."""


class RowJob(NamedTuple):
    """All that an operation says of itself. Nothing in this package knows which operation it is."""

    # The logits and their target, for each pairing of the inputs.
    operands: Sequence[Operands]
    math: RowMath
    # By option, or by the name given to --write. Those that were not asked for are passed over.
    outputs: Mapping[str, RowOutput]
    # In the order of their keys in the summary.
    statistics: Sequence[Statistic[Any]]
    first_passes: Sequence[FirstPass] = ()
    top_k: int = 0


class RowProcedure(Procedure):
    work: RowWork

    def __init__(self, job: RowJob, context: Context) -> None:
        self.job, self.context = job, context
        pieces = [self._piece(operands) for operands in job.operands]
        for statistic in job.statistics:
            statistic.plan_outputs(job.operands, context)
        # Of the first input that comes in tiles; a top k is far smaller than the work that it stands for.
        job_bytes = sum(each.pairing.part_of(each.providers[-1].role).nbytes for each in job.operands)
        cuts = [
            cut_piece(piece, number, job.statistics, context.backend, context.budget, job_bytes)
            for number, piece in enumerate(pieces)
        ]
        self.work = RowWork(context, pieces, cuts, job.statistics)

    def _piece(self, operands: Operands) -> Piece:
        pairing, axis, outputs = operands.pairing, operands.logits.axis, self.job.outputs
        shape = replaced(pairing.part.shape, axis, self.job.math.classes)
        coverage = None
        if isinstance(options := self.context.options, RowOptions) and options.missing == "skip":
            from xentcli.ops.rows.coverage import open_coverage

            coverage = open_coverage(operands, replaced(shape, axis, 1))
        sinks = [
            (outputs[name].content, open_sink(name, outputs[name], operands, self.context, coverage))
            for name in pairing.outputs
            if name in outputs
        ]
        piece = Piece(
            shape=shape,
            axis=axis,
            lead=next(iter(pairing.sources.values())),
            start=pairing.start,
            math=self.job.math._replace(strided=prod(shape[axis + 1 :]) > 1),
            providers=operands.providers,
            target=operands.target,
            labelling=operands.labelling,
            sinks=sinks,
            top_k=self.job.top_k,
            coverage=coverage,
        )
        _uncross(piece, self.context)
        return piece

    def prepare(self, run: Runner, ledger: Ledger) -> None:
        work = self.work
        for piece in work.pieces:
            for _, sink in piece.sinks if piece.coverage else ():
                sink.clear()
        for first_pass in self.job.first_passes:
            changes = first_pass.run(work, self.context, run)
            work.pieces = [piece._replace(math=piece.math._replace(**changes)) for piece in work.pieces]
        # The journal of an earlier version lacks newer statistics, so its blocks are read again for them.
        tally: Tally = ledger.partial
        if lacking := [s for s in work.statistics if s.name not in tally.values and not s.only_checks]:
            catching_up = without_outputs(work, self.context, lacking)
            catching_up.blocks = ledger.done
            ledger.partial = Tally(tally.totals, {**tally.values, **run(catching_up).values})

    def report(self, ledger: Ledger) -> Summary:
        tally: Tally = ledger.partial
        pieces, space = self.work.pieces, self.context.space
        rows = sum(piece.rows for piece in pieces)
        summary: Summary = {"rows": rows, "classes": self.job.math.classes}
        totals = tally.totals.plus(self.work.unvisited(ledger.counts))
        findings = Findings(pieces, rows, totals, tally.values, summary, ledger.counts, self.context)
        for statistic in self.job.statistics:
            summary |= statistic.report(tally.values.get(statistic.name), findings)
        write_ends(space.ends)
        ledger.counts += space.counts
        return summary


def _uncross(piece: Piece, context: Context) -> None:
    """Rechunks those of the stored inputs whose chunks lie across the others', or the wide output's."""
    stored = [each for each in piece.providers if isinstance(each, Stored)]
    tensors = [*(each.source for each in stored), *filter(None, [piece.wide_sink])]
    # A sparse input would be written out in full.
    if stored and len(tensors) > 1 and any(tensor.chunks for tensor in tensors) and not piece.coverage:
        from xentcli.engine.rechunk import uncrossed

        sink = piece.wide_sink if piece.providers[0] in stored else None
        sources = uncrossed([each.source for each in stored], sink, context.budget)
        for each, source in zip(stored, sources, strict=True):
            each.source = source


def without_outputs(
    work: RowWork, context: Context, statistics: Sequence[Statistic[Any]], **changes: Any
) -> RowWork:
    """The same blocks for the sake of other statistics, with some fields of `RowMath` changed."""
    pieces = [piece._replace(sinks=[], math=piece.math._replace(**changes)) for piece in work.pieces]
    return RowWork(context, pieces, work.cuts, statistics)
