"""assign, add, sub and lerp, over one array or whole checkpoints."""

from xentcli.errors import UsageError
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.pairing import pair
from xentcli.ops.members.combine import combine, plan_members, wanted_like
from xentcli.ops.members.formula import Formula, Member, update_formula
from xentcli.ops.members.selection import check_pair
from xentcli.options.members import UpdateOptions
from xentcli.stores.inputs import is_pattern, open_container, open_parts
from xentcli.stores.protocol import Container

FAIL_IF_KEYS = dict.fromkeys(("tensors", "elements"))


def plan(options: UpdateOptions, context: Context) -> Plan:
    formula = update_formula(options.op, options.scale)
    if is_pattern(options.params):
        return _plan_parts(formula, options, context)
    params = open_container(options.params, "params")
    if is_pattern(options.update):
        update = Container(str(options.update), {"": open_parts(options.update, "update").joined()})
    else:
        update = open_container(options.update, "update")
    return combine(params, [update], formula, options, context)


def _plan_parts(formula: Formula, options: UpdateOptions, context: Context) -> Plan:
    """PARAMS is a pattern, whose matches are the parts of one tensor, or are updated file by file."""
    if options.in_place:
        raise UsageError(
            f"{options.params} is a pattern, which --in-place cannot replace in one step; use -o"
        )
    inputs = {"params": open_parts(options.params, "params"), "update": open_parts(options.update, "update")}
    context.reads(source for parts in inputs.values() for source in parts.sources)
    members, tensors = [], set()
    for pairing in pair(inputs, {"output": options.output}):
        params, update = pairing.sources.values()
        check_pair(formula, params, update, context, lone=True)
        sinks = context.sinks_for(
            "output", pairing.outputs["output"], {"": wanted_like(pairing.part, context)}
        )
        members.append(Member.of_sources([params, update], sinks[""], pairing.start))
        tensors.add(params)
    return plan_members(context, formula, members, {"tensors": len(tensors), "kept": []})
