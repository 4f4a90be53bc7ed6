"""What softmax, loss and compare share: from options to pieces, and their common warnings."""

from abc import abstractmethod
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xentcli.backends.protocol import RowMath
from xentcli.dtypes import FLOAT32, FLOAT64, DType, dtype_name, is_float
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.operation import Procedure
from xentcli.ops.rows.inputs import RowInputs, is_per_row, mismatch, place_of, require_real
from xentcli.ops.rows.pairing import Pairing, pair
from xentcli.ops.rows.plan import RowPlanner, RowTensors
from xentcli.ops.rows.work import Piece, RowWork
from xentcli.ops.statistics.band import Statistics
from xentcli.ops.statistics.tally import Tally
from xentcli.ops.wording import counted, finite, overflow_warning
from xentcli.options.rows import MAX_CLASSES
from xentcli.stores.boxes import Shape, grown, replaced, without
from xentcli.stores.inputs import open_parts
from xentcli.stores.protocol import Sink, Source, Wanted

# A per-row chunk makes one task of its rows, so it covers only a few wide chunks.
WIDE_CHUNKS_PER_ROW_CHUNK, MOST_ROW_CHUNK = 16, 1 << 16
MOST_POSITIONS = 2048
ROW_NUMBERS = ("rows", "classes", "nonfinite")


class Wiring(NamedTuple):
    """What an operation reads and writes for one pairing."""

    wide: dict[str, Source]
    labels: Source | None = None
    wide_sink: Sink | None = None
    value_sink: Sink | None = None
    class_sink: Sink | None = None


class RowJob(Procedure):
    # The inputs that are paired with each other, logits first; and how many of them are logits.
    roles: ClassVar[tuple[str, ...]]
    logit_roles: ClassVar[int] = 1
    work: RowWork
    axis: int

    @abstractmethod
    def wire(self, pairing: Pairing, shape: Shape) -> Wiring:
        """Check the other inputs against logits of this shape, and plan the outputs."""

    def constants(self) -> dict[str, Any]:
        """Fields of RowMath."""
        return {}

    def statistics(self) -> Statistics:
        return Statistics()

    def class_count(self, lead: Source) -> int:
        return lead.shape[self.axis]

    def __init__(self, options: Any, context: Context) -> None:
        self.options, self.context, self.tensors = options, context, options.inputs()
        self.results, self.warn, self.reads = context.results, context.warn, context.reads
        self.output_dtype = context.output_dtype
        self.build()

    def report(self, ledger: Ledger) -> Summary:
        facts = self.facts(ledger)
        if overflowed := ledger.partial.totals.overflowed:
            self.warn(overflow_warning(overflowed))
        return facts

    def build(self) -> None:
        o = self.options
        self.inputs = {
            role: open_parts(self.tensors[role], role) for role in self.roles if role in self.tensors
        }
        self.reads(source for parts in self.inputs.values() for source in parts.sources)
        self.logits = [self.inputs[role] for role in self.roles[: self.logit_roles]]
        first = self.logits[0].sources[0]
        for parts in self.logits:
            _check_logits(parts.sources[0], o.axis)
        self.axis = o.axis % len(first.shape)
        outputs = {
            option: given for option, given in self.results.items() if given is not None and option != "plot"
        }
        self.pairings = pair(self.inputs, outputs)
        self.classes = self._checked_classes()
        dtypes = [parts.sources[0].dtype for parts in self.logits]
        self.value_dtype = self.output_dtype(FLOAT64 if FLOAT64 in dtypes else FLOAT32)
        # A float32 logarithm, or the difference of two float32 tanh, would miss the accuracy bounds.
        precise = (
            FLOAT64 in (*dtypes, self.value_dtype) or o.from_probs or (o.command == "compare" and o.softcap)
        )
        self.real = FLOAT64 if precise else FLOAT32
        self.math = RowMath(
            "none", self.classes, self.real, temperature=o.temperature, from_probs=o.from_probs
        )
        self.math = self.math._replace(softcap=o.softcap or 0.0, **self.constants())
        self.top_k = getattr(o, "top_k", None) or 0
        self.logit_bytes = sum(source.nbytes for source in self.logits[0].sources)
        pieces = [self._piece(pairing) for pairing in self.pairings]
        self.rows = sum(prod(without(piece.shape, self.axis)) for piece in pieces)
        self.work = RowWork(self.context, pieces, self._with_picture(pieces), self.top_k)
        if self.classes == 1:
            self.warn(
                f"{self.logits[0].name} has one class on axis {self.axis}, so every probability is 1; "
                "check --axis"
            )

    def _checked_classes(self) -> int:
        leads = [pairing.sources[self.roles[0]] for pairing in self.pairings]
        classes = self.class_count(leads[0])
        for lead, pairing in zip(leads, self.pairings, strict=True):
            if self.axis == 0 and pairing.part is not lead:
                raise BadInputError(
                    f"{lead.name} is joined along its class axis, so its outputs cannot be patterns"
                )
            if self.class_count(lead) != classes:
                raise BadInputError(
                    f"{leads[0].name} has {classes} classes but {lead.name} has {self.class_count(lead)}; "
                    "check --axis and the pattern"
                )
        if not 0 < classes <= MAX_CLASSES:
            problem = f"{classes} classes, past the limit of 2^31 - 1," if classes else "no classes"
            raise BadInputError(f"{leads[0].name} has {problem} on axis {self.axis}; check --axis")
        return classes

    def _piece(self, pairing: Pairing) -> Piece:
        o, axis, lead = self.options, self.axis, pairing.sources[self.roles[0]]
        joined, shape = (replaced(source.shape, axis, self.classes) for source in (lead, pairing.part))
        wiring = self.wire(pairing, joined)
        per_row = [pairing.sources.get(role) for role in ("mask", "sample_weights")]
        for source in filter(None, per_row):
            require_real(source)
            if not is_per_row(source.shape, joined, axis):
                raise mismatch(source, lead, joined, axis, may_be_dense=False)
        inputs = RowInputs(joined, axis)
        if o.command != "softmax":
            if o.shift and len(shape) < 2:
                raise BadInputError(f"{lead.name} is a single row, so --shift has no positions to move along")
            inputs = RowInputs(joined, axis, wiring.labels, per_row[0], per_row[1], o.ignore_index, o.shift)
        if o.command != "softmax":
            dense: Any = "dense" if wiring.labels is None else "sparse"
            self.math = self.math._replace(target="reference" if o.command == "compare" else dense)
        math = self.math._replace(strided=prod(shape[axis + 1 :]) > 1)
        wide, sinks = list(wiring.wide.values()), [sink for sink in wiring[3:] if sink]
        tensors = RowTensors(wide, wiring.wide_sink, inputs.sources, sinks)
        planner = RowPlanner(
            shape, axis, math, self.top_k, tensors, self.context.backend, self.context.budget
        )
        plan = planner.plan(self.logit_bytes)
        return Piece(shape, axis, pairing.start, math, plan, wiring.wide, inputs, *wiring[2:])

    def sink(self, pairing: Pairing, option: str, dtype: DType, classes: int | None) -> Sink | None:
        """An output with that many entries on the class axis, or without the axis."""
        if option not in pairing.outputs:
            return None
        like, axis = pairing.part, self.axis
        axes, frame = tuple(range(len(like.shape))), replaced(like.shape, axis, 1)
        rows = self.context.chunk_bytes // (
            self.classes * max(like.dtype.itemsize, self.value_dtype.itemsize)
        )
        chunks = grown((1,) * len(axes), frame, rows)
        if classes != self.classes:
            most = min(MOST_ROW_CHUNK, self.context.chunk_bytes // (8 * (classes or 1)))
            chunks = grown(chunks, frame, min(most, WIDE_CHUNKS_PER_ROW_CHUNK * prod(chunks)))
        if classes is None:
            wanted = Wanted(without(frame, axis), dtype, like, without(axes, axis), without(chunks, axis))
        else:
            wanted = Wanted(
                replaced(frame, axis, classes), dtype, like, axes, replaced(chunks, axis, classes)
            )
        return self.context.sinks_for(option, pairing.outputs[option], {"": wanted})[""]

    def _with_picture(self, pieces: list[Piece]) -> Statistics:
        statistics = self.statistics()
        if self.results.get("plot") is None:
            return statistics
        from xentcli.ops.statistics.plot import Picture

        self.picture = Picture(self.results["plot"])
        self.context.stage(self.picture.name, self.picture)
        rank = len(pieces[0].shape)
        # Rows of a class-first volume have no axis that is a position.
        sequences = self.options.shift or rank == 3 or (rank > 3 and self.axis == rank - 1)
        longest = max(without(piece.shape, self.axis)[-1] for piece in pieces) if sequences else 0
        return statistics._replace(spread=True, position_step=-(-longest // MOST_POSITIONS))

    def draw(self, tally: Tally, quantity: str) -> None:
        if self.results["plot"] is not None:
            title = " against ".join(parts.name for parts in self.logits[::-1])
            self.picture.draw(title, quantity, tally, self.work.statistics.position_step)

    def worst_rows(self, tally: Tally, key: str) -> list[tuple[Summary, Piece, list[int], int, int]]:
        """Each one's entry so far, piece, position in the piece's sources, and two classes."""
        listed = []
        for value, which, flat, first, second in tally.worst.table.tolist() if tally.worst else ():
            piece = self.work.pieces[int(which)]
            position = [int(i) for i in np.unravel_index(int(flat), replaced(piece.shape, self.axis, 1))]
            position[0] += piece.start
            file, within = place_of(next(iter(piece.wide.values())), position)
            entry = {"index": list(without(tuple(within), self.axis))}
            entry_file = {} if self.logits[0].stems is None else {"file": file}
            listed.append(
                (entry | entry_file | {key: finite(value)}, piece, position, int(first), int(second))
            )
        return listed

    def facts(self, ledger: Ledger) -> Summary:
        tally: Tally = ledger.partial
        for bit, (role, parts) in enumerate(zip(self.roles, self.logits, strict=False)):
            if missing := ledger.counts[f"missing {role}"]:
                self.warn(
                    f"{parts.name} lacks {counted(missing, 'chunk')}, read as the fill value; "
                    "check that it is complete"
                )
            if tally.like_probabilities >> bit & 1:
                self.warn(f"{parts.name} looks like probabilities, not logits; if it is, add --from-probs")
        if nonfinite := int(tally.totals.nonfinite):
            names = " or ".join(parts.name for parts in self.logits)
            self.warn(
                f"{counted(nonfinite, 'row')} gave a non-finite result; look for NaN or infinities in {names}"
            )
        return {"rows": self.rows, "classes": self.classes, "nonfinite": nonfinite}


def _check_logits(source: Source, axis: int) -> None:
    rank = len(source.shape)
    if not is_float(source.dtype):
        raise BadInputError(
            f"{source.name} has dtype {dtype_name(source.dtype)}, but logits are float16, bfloat16, float32 "
            "or float64; convert it, or check the order of the arguments"
        )
    if not rank:
        raise BadInputError(f"{source.name} is a scalar, but logits need a class axis")
    if not -rank <= axis < rank:
        raise BadInputError(
            f"{source.name} has shape {source.shape}, so --axis must be from {-rank} to {rank - 1}"
        )
