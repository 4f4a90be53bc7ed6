"""From the options that name heads to the providers of their logits."""

from collections.abc import Sequence
from math import prod

from xentcli.backends.products.protocol import Factors
from xentcli.dtypes import FLOAT32, FLOAT64
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.heads.finding import Head, find_head
from xentcli.ops.heads.provider import Projected, Projection
from xentcli.ops.heads.reading import SharedHead
from xentcli.ops.rows.providers import Provider
from xentcli.options.rows import RowOptions
from xentcli.stores.protocol import Source


def project(
    options: RowOptions,
    context: Context,
    role: str,
    hidden: Sequence[Source],
    axis: int,
    opened: dict[tuple[str, bool], SharedHead],
) -> list[Provider]:
    """The logits of each part of one input. `opened` has the heads of the job's other inputs."""
    option, first = options.head_option(role), hidden[0]
    assert option is not None
    _check_widths(hidden, axis)
    head = find_head(getattr(options, option), options.head_bias, option, first)
    if (option, head.transposed) not in opened:
        opened[option, head.transposed] = SharedHead(option, head, context.budget.memory)
        _note_use(options, context, option, head)
    if options.classes and options.classes > head.classes:
        raise BadInputError(
            f"--classes is {options.classes}, but {head.weight.name} has {head.classes}; lower it"
        )
    dtypes = [first.dtype, context.output_dtype(FLOAT32), *(source.dtype for source in head.sources)]
    factors = Factors(
        rows=max(prod(source.shape[:-1]) for source in hidden),
        features=head.features,
        classes=options.classes or head.classes,
        hidden_dtype=first.dtype,
        head_dtype=head.weight.dtype,
        transposed=head.transposed,
        real=FLOAT64 if FLOAT64 in dtypes else FLOAT32,
        backward=role != "reference" and "backprop" in options.outputs(),
        on_device=first.on_device,
    )
    shared = opened[option, head.transposed]
    projection = Projection(shared, factors, context.backend_name, context.options.device)
    return [Projected(role, source, projection) for source in hidden]


def _check_widths(hidden: Sequence[Source], axis: int) -> None:
    first = hidden[0]
    if axis != len(first.shape) - 1:
        raise BadInputError(
            f"with a head, the last axis of {first.name} is its width and becomes the class axis; drop --axis"
        )
    for other in hidden:
        if other.shape[-1] != first.shape[-1]:
            raise BadInputError(
                f"{first.name} has width {first.shape[-1]} but {other.name} has {other.shape[-1]}, so one "
                "head cannot fit both; narrow the pattern"
            )


def _note_use(options: RowOptions, context: Context, option: str, head: Head) -> None:
    context.reads(head.sources)
    context.heads[option] = head.weight.name
    if head.bias is not None:
        context.heads[f"{option}_bias"] = head.bias.name
    # A fitted temperature takes up any scale.
    scaled = options.temperature != 1 or getattr(options, "fit_temperature", False)
    for warning in head.warnings(capped=bool(options.softcap), scaled=scaled):
        context.warn(warning)
