"""The steps that update and merge share, from their opened inputs to the summary."""

from collections.abc import Iterable
from math import prod

from xentcli.dtypes import is_float
from xentcli.engine.job import Passes, Summary
from xentcli.errors import UsageError
from xentcli.ops.arrays import empty_like, is_writeable
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.pairing import refuse_patterns
from xentcli.ops.members.formula import Formula, InputMembers, Member
from xentcli.ops.members.selection import MemberSelection
from xentcli.ops.members.work import MembersPass, MemberTally
from xentcli.ops.wording import counted
from xentcli.options.members import MemberOptions
from xentcli.stores.boxes import grown, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.arrays import ArraySink
from xentcli.stores.inputs import require_numbers
from xentcli.stores.outputs import check_rewritable
from xentcli.stores.protocol import Container, Sink, Source, Wanted


def wanted_like(params: Source, context: Context, kept: bool = False) -> Wanted:
    """The output's tensor for a member of PARAMS."""
    shape = params.shape
    dtype = context.output_dtype(params.dtype) if is_float(params.dtype) and not kept else params.dtype
    chunks = grown((1,) * len(shape), shape, context.chunk_bytes // dtype.itemsize)
    return Wanted(shape, dtype, params, tuple(range(len(shape))), chunks, same_quantity=True, kept=kept)


def plan_members(context: Context, formula: Formula, members: list[Member], known: Summary) -> Plan:
    """`known` has the summary keys that are settled before any value is read, except `elements`."""
    main = MembersPass(context, formula, members)
    elements = sum(prod(member.sink.shape) for member in members if not member.is_kept)

    def passes() -> Passes[Summary]:
        _judge((yield main) or MemberTally(), formula, context)
        if not isinstance(params := context.options.rewritten, str | None):
            # The new values went to a copy, so that an error or an interrupt leaves the array unchanged.
            own = ArraySink("params", params)
            own.write(whole(own.shape), members[0].sink.view(whole(own.shape)), Buffers())
        return {"tensors": known["tensors"], "elements": elements} | known

    return main, passes()


def _judge(tally: MemberTally, formula: Formula, context: Context) -> None:
    """Refuses a result that has lost values, and warns of one that is right but surprising."""
    counts, first_nan, first_overflow = tally
    if counts.overflowed:
        context.doubt(
            f"{counted(counts.overflowed, 'finite value')} would overflow "
            f"{first_overflow or 'the output'}; use a wider dtype, or keep the member with --exclude"
        )
    if first_nan:
        context.doubt(
            f"values would be lost to NaN, the first because {first_nan}; mend that input, or keep the "
            "member with --exclude"
        )
    if counts.nans:
        before = "" if context.options.as_given else " where there were NaNs before"
        context.warn(f"the output holds {counted(counts.nans, 'NaN')}{before}")
    # Compare sizes, not counts: most values of a head's gradient are too small to matter.
    if counts.lost_change * 2 > counts.change:
        merges = formula.is_merge
        context.warn(
            f"{counts.lost_change / counts.change:.1%} of the {'merged change' if merges else 'update'}, "
            "by size, is in steps that round away in the output's dtype; use a wider --dtype"
            + ("" if merges else " or a larger --scale")
        )


def combine(
    params: Container,
    others: Iterable[Container],
    formula: Formula,
    options: MemberOptions,
    context: Context,
    listed: Summary | None = None,
) -> Plan:
    """Plans new values for the members of `params`. `listed` is added to the summary."""
    refuse_patterns(params.name, [options.output])
    selection = MemberSelection(params, formula, options, context)
    for other in others:
        selection.add(other)
    combined, inputs = selection.finish(), selection.inputs
    known = {"tensors": len(combined), "kept": [key for key in params.chosen if key not in combined]}
    in_place = options.rewritten is not None
    if in_place:
        # A container is replaced whole, with its other members.
        params.selected = None
        if params.path is not None:
            check_rewritable(params)
    unchanged = [InputMembers(params.chosen, {})]
    copied = (source for each in (*unchanged, *inputs[1:]) for source in each.sources_but(combined))
    context.reads((each.source(key) for each in inputs for key in combined), copied)
    context.input_paths += [params.path] if params.path else []

    wanted = {key: wanted_like(source, context, key not in combined) for key, source in params.chosen.items()}
    _check_storable(params, wanted, options, is_lone=len(inputs[0].members) == 1)
    left_out = selection.settle_unread_weights()
    context.layout = context.layout._replace(
        in_place=in_place, mixed_ranks=len(wanted) > 1, left_out=left_out
    )
    sinks = (
        _in_place_sinks(params, wanted, context)
        if in_place
        else context.sinks_for("output", options.output, wanted, params)
    )
    members = [
        Member(inputs, key, sink) if key in combined else Member(unchanged, key, sink, is_kept=True)
        for key, sink in sinks.items()
    ]
    return plan_members(context, formula, members, known | (listed or {}))


def _check_storable(
    params: Container, wanted: dict[str, Wanted], options: MemberOptions, is_lone: bool
) -> None:
    to_memory = options.rewritten is None and not isinstance(options.output, str)
    for tensor in wanted.values():
        if tensor.dtype.hasobject or (tensor.like.opaque and to_memory):
            require_numbers(tensor.like)
    ranks = {len(tensor.shape) for tensor in wanted.values()}
    if options.chunks and not is_lone and len(options.chunks) not in ranks:
        raise UsageError(
            f"--chunks has {len(options.chunks)} entries, but no member of {params.name} has that rank"
        )


def _in_place_sinks(params: Container, wanted: dict[str, Wanted], context: Context) -> dict[str, Sink]:
    context.results["output"] = context.given.rewritten
    if params.path is not None:
        return context.sinks_for("output", params.name, wanted, params)
    if not is_writeable(array := context.options.rewritten):
        raise UsageError("in_place needs params to be a writeable array or a path")
    if wanted[""].dtype != params.members[""].dtype:
        raise UsageError("in_place cannot change an array's dtype; use output")
    return {"": ArraySink("params", empty_like(array))}
