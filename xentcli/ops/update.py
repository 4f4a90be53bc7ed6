"""assign, add, sub and lerp, over one array or whole checkpoints."""

from math import prod

from xentcli.dtypes import dtype_name, is_float
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.arrays import empty_like, is_writeable
from xentcli.ops.context import Context
from xentcli.ops.members.matching import match
from xentcli.ops.members.work import Member, UpdateWork
from xentcli.ops.operation import Procedure
from xentcli.ops.rows.pairing import pair, refuse_patterns
from xentcli.ops.wording import counted, overflow_warning
from xentcli.options.members import UpdateOptions
from xentcli.stores.boxes import grown, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.arrays import ArraySink
from xentcli.stores.inputs import is_pattern, listing, open_container, open_parts, require_numbers
from xentcli.stores.outputs import check_rewritable
from xentcli.stores.protocol import Container, Sink, Source, Wanted

NUMBERS = dict.fromkeys(("tensors", "elements"))


def plan(options: UpdateOptions, context: Context) -> Procedure:
    return UpdateProcedure(options, context)


class UpdateProcedure(Procedure):
    def __init__(self, options: UpdateOptions, context: Context) -> None:
        self.options, self.context = options, context
        o = options
        self.scaled = o.op == "lerp" or o.scale != 1
        self.kept: list[str] = []
        self.own_array: tuple[ArraySink, ArraySink] | None = None
        members = self._from_pattern() if is_pattern(o.params) else self._from_container()
        self.updated = [member for member in members if member.update is not None]
        self.work = UpdateWork(context, members, o.op, o.scale)

    def _check(self, params: Source, update: Source, lone: bool) -> None:
        skip = "" if lone else ", or keep it with --exclude"
        try:
            ours, theirs = (require_numbers(source).dtype for source in (params, update))
        except BadInputError as error:
            raise BadInputError(f"{error}{skip}") from None
        if params.shape != update.shape:
            raise BadInputError(
                f"{params.name} has shape {params.shape} but {update.name} has {update.shape}; "
                f"make them equal{skip}"
            )
        whole_numbers = ours.kind in "biu"
        lossy = (whole_numbers and theirs.kind not in "biu") or (theirs.kind == "c" and ours.kind != "c")
        if lossy or (ours.kind == "b" and theirs.kind != "b"):
            raise BadInputError(
                f"{update.name} is {dtype_name(theirs)}, which the {dtype_name(ours)} of {params.name} "
                f"cannot hold; convert one of them{skip}"
            )
        if whole_numbers and self.scaled:
            raise BadInputError(
                f"{params.name} is {dtype_name(ours)}, which cannot take a scale; convert it to floats"
            )
        if ours.kind == "b" and self.options.op != "assign":
            raise BadInputError(f"{params.name} is bool, which only --op assign covers; convert it{skip}")

    def _wanted(self, params: Source, updated: bool) -> Wanted:
        dtype = (
            self.context.output_dtype(params.dtype) if updated and is_float(params.dtype) else params.dtype
        )
        chunks = grown((1,) * len(params.shape), params.shape, self.context.chunk_bytes // dtype.itemsize)
        return Wanted(
            params.shape,
            dtype,
            params,
            tuple(range(len(params.shape))),
            chunks,
            same_quantity=True,
            kept=not updated,
        )

    def _from_pattern(self) -> list[Member]:
        o = self.options
        if o.in_place:
            raise UsageError(f"{o.params} is a pattern, which --in-place cannot replace in one step; use -o")
        inputs = {role: open_parts(o.inputs()[role], role) for role in ("params", "update")}
        self.context.reads(source for parts in inputs.values() for source in parts.sources)
        members = []
        for pairing in pair(inputs, {"output": o.output}):
            params, update = pairing.sources.values()
            self._check(params, update, lone=True)
            sinks = self.context.sinks_for(
                "output", pairing.outputs["output"], {"": self._wanted(pairing.part, True)}
            )
            members.append(Member(params, update, sinks[""], pairing.start))
        return members

    def _from_container(self) -> list[Member]:
        o = self.options
        params = open_container(o.params, "params")
        refuse_patterns(params.name, [o.output])
        if is_pattern(o.update):
            update = Container(o.update, {"": open_parts(o.update, "update").joined()})
        else:
            update = open_container(o.update, "update")
        updates, alone = match(params, update, o.exclude, o.strip_prefix)
        lone = len(params.chosen) == len(update.chosen) == 1
        if self.scaled and not lone:
            counters = [key for key in updates if params.members[key].dtype.kind in "biu"]
            updates = {
                key: s for key, s in updates.items() if key not in counters or params.members[key].opaque
            }
        for key, source in updates.items():
            self._check(params.members[key], source, lone)
        self.kept = [key for key in params.chosen if key not in updates]
        if alone:
            self.context.warn(
                f"{params.name} has {counted(len(alone), 'member')} that {update.name} lacks, "
                f"kept unchanged: {listing(alone, 3)}; --exclude says that this is meant"
            )
        if o.in_place:
            # The file is replaced whole, with its other members.
            params.selected = None
        self.context.reads(
            [*(params.members[key] for key in updates), *updates.values()],
            [*params.chosen.values(), *update.chosen.values()],
        )
        self.context.input_paths += [params.path] if params.path else []
        wanted = {key: self._wanted(source, key in updates) for key, source in params.chosen.items()}
        for tensor in wanted.values():
            if tensor.dtype.hasobject or (
                tensor.like.opaque and not (o.in_place or isinstance(o.output, str))
            ):
                require_numbers(tensor.like)
        if o.chunks and not lone and len(o.chunks) not in {len(tensor.shape) for tensor in wanted.values()}:
            raise UsageError(
                f"--chunks has {len(o.chunks)} entries, but no member of {params.name} has that rank"
            )
        self.context.layout = self.context.layout._replace(in_place=o.in_place, mixed_ranks=len(wanted) > 1)
        sinks = (
            self._in_place(params, wanted)
            if o.in_place
            else self.context.sinks_for("output", o.output, wanted, params)
        )
        return [Member(params.members[key], updates.get(key), sink) for key, sink in sinks.items()]

    def _in_place(self, params: Container, wanted: dict[str, Wanted]) -> dict[str, Sink]:
        o = self.options
        self.context.results["output"] = self.context.given.rewritten
        if params.path is not None:
            check_rewritable(params)
            return self.context.sinks_for("output", params.name, wanted, params)
        if not is_writeable(o.params):
            raise UsageError("in_place needs params to be a writeable array or a path")
        if wanted[""].dtype != params.members[""].dtype:
            raise UsageError("in_place cannot change an array's dtype; use output")
        # Staged like a file, so that an error or an interrupt leaves it wholly old.
        staged = ArraySink("params", empty_like(o.params))
        self.own_array = staged, ArraySink("params", o.params)
        return {"": staged}

    def report(self, ledger: Ledger) -> Summary:
        totals = ledger.partial.totals
        if totals.rounded_away * 2 > totals.nonzero:
            self.context.warn(
                f"{totals.rounded_away / totals.nonzero:.1%} of the update's non-zero values round away "
                "in the output's dtype; use a wider --dtype or a larger --scale"
            )
        if totals.overflowed:
            self.context.warn(overflow_warning(totals.overflowed))
        if self.own_array:
            staged, own = self.own_array
            own.write(whole(own.shape), staged.array, Buffers())
        tensors = len({id(member.params) for member in self.updated})
        return {
            "tensors": tensors,
            "elements": sum(prod(m.sink.shape) for m in self.updated),
            "kept": self.kept,
        }
