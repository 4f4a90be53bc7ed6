"""A weighted sum of many arrays or checkpoints, rounded once."""

from collections.abc import Iterator

from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context, Plan
from xentcli.ops.members.combine import combine
from xentcli.ops.members.formula import merge_formula
from xentcli.ops.wording import counted
from xentcli.options.members import MOST_INPUTS, MergeOptions
from xentcli.stores.inputs import is_pattern, listing, open_container, open_parts
from xentcli.stores.patterns import expand
from xentcli.tensors import Tensor

FAIL_IF_KEYS = dict.fromkeys(("tensors", "elements"))


def plan(options: MergeOptions, context: Context) -> Plan:
    inputs = [entry for i, given in enumerate(options.inputs) for entry in _matches(given, f"inputs[{i}]")]
    names, weights = [name for name, _ in inputs], options.weights
    if len(inputs) > MOST_INPUTS:
        raise UsageError(
            f"{len(inputs):,} inputs are past the limit of {MOST_INPUTS:,}; merge them in groups"
        )
    if weights is not None and len(weights) != len(inputs):
        raise UsageError(
            f"--weights has {counted(len(weights), 'number')} for {counted(len(inputs), 'input')} "
            f"({listing(names, 5)}); give one for each, in that order"
        )
    base = [] if options.base is None else list(_matches(options.base, "base"))
    if len(base) > 1:
        raise BadInputError(f"--base is one checkpoint, but {options.base} matches {len(base)}; name one")
    containers = (open_container(tensor, name) for name, tensor in (*base, *inputs))
    formula = merge_formula(weights, len(inputs), has_base=bool(base))
    listed = {"inputs": names, "weights": list(weights or [1 / len(inputs)] * len(inputs))}
    return combine(next(containers), containers, formula, options, context, listed)


def _matches(given: Tensor, keyword: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors that one argument stands for, each under its name."""
    if not isinstance(given, str):
        yield keyword, given
    elif not is_pattern(given):
        yield given, given
    else:
        # If it matches no paths, it may match the members of one container.
        names = list(expand(given)) or [source.name for source in open_parts(given, keyword).sources]
        yield from ((name, name) for name in names)
