"""From the options that name heads to the providers of their logits."""

from collections.abc import Sequence
from math import isclose, prod
from typing import TYPE_CHECKING, NamedTuple

from xentcli.backends.products.protocol import Factors
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.checkpoint import Checkpoint, checkpoint_of
from xentcli.ops.logits.heads.finding import Head, may_be_head, plain_head, require_width
from xentcli.ops.logits.heads.provider import Projected, Projection, SharedHead, StateStep, array_head
from xentcli.ops.logits.provider import Provider
from xentcli.options.rows import HEAD_GRADIENTS, RowOptions
from xentcli.stores.inputs import is_pattern, open_container, open_parts
from xentcli.stores.protocol import Container, Source

if TYPE_CHECKING:
    from xentcli.backends.row_steps import RowStep
    from xentcli.ops.logits.heads.model import Model

# Hidden states are narrower than this, and a language model's logits are not.
LEAST_VOCABULARY = 30_000


class HeadSteps(NamedTuple):
    """All that turns one input's hidden states into logits, in order."""

    head: Head
    checks: Sequence[StateStep] = ()
    # Norms, dense layers and activations, each with its name.
    layers: Sequence[tuple[str, "Head | RowStep"]] = ()
    scale: float = 1.0
    scales_states: bool = False
    cap: float = 0.0
    # How many classes the model keeps, if not all.
    cut: int | None = None

    def names(self) -> list[str]:
        around_product = (
            ("scale", self.scale != 1 and self.scales_states),
            ("product", True),
            ("bias", self.head.bias is not None),
            ("scale", self.scale != 1 and not self.scales_states),
            ("cap", self.cap),
            ("cut", self.cut),
        )
        return [name for name, _ in self.layers] + [name for name, is_taken in around_product if is_taken]


def project(
    options: RowOptions,
    context: Context,
    role: str,
    hidden: Sequence[Source],
    axis: int,
    opened: dict[tuple[str, bool], SharedHead],
) -> list[Provider]:
    """Returns a provider of logits for each part of an input. `opened` has the job's other heads."""
    option, first = options.head_option(role), hidden[0]
    assert option is not None
    _check_widths(hidden, axis)
    steps = _find_steps(options, context, option, first)
    head, classes = steps.head, steps.cut or steps.head.classes
    if options.classes and options.classes > classes:
        raise BadInputError(f"--classes is {options.classes}, but {head.weight.name} has {classes}; lower it")
    gradients = {"backprop", *HEAD_GRADIENTS}.intersection(options.outputs() if role != "reference" else ())
    if "backprop" in gradients and steps.layers:
        obstacle = "final norm" if options.final_norm else "dense layer"
        raise BadInputError(
            f"--backprop does not go through the {obstacle} before {head.weight.name}; drop it, or give the "
            "states that this matrix is given, with --plain-head"
        )
    dense = [layer for _, layer in steps.layers if isinstance(layer, Head)]
    sources = [source for each in (*dense, head) for source in each.sources]
    context.reads(sources)
    context.heads[option], context.head_steps[option] = head.weight.name, steps.names()
    if head.bias is not None:
        context.heads[f"{option}_bias"] = head.bias.name

    dtypes = [first.dtype, context.output_dtype(FLOAT32), *(source.dtype for source in sources)]
    real, rows = FLOAT64 if FLOAT64 in dtypes else FLOAT32, max(prod(each.shape[:-1]) for each in hidden)
    backend = context.backend.name, context.options.device
    # However many heads are kept in memory, together they take no more than two could.
    room = 2 * context.budget.memory // max(2, len(options.models))

    def factors(matrix: Head, dtype: DType) -> Factors:
        sizes, dtypes = (rows, matrix.features, matrix.classes), (dtype, matrix.weight.dtype)
        return Factors(*sizes, *dtypes, matrix.transposed, real, backward=False, on_device=first.on_device)

    before, features, dtype = list(steps.checks), first.shape[-1], first.dtype
    for _, layer in steps.layers:
        if isinstance(layer, Head):
            shared = SharedHead(option, layer, room)
            before.append(product := Projection(shared, factors(layer, dtype), *backend))
            features, dtype = layer.classes, product.multiplier.dtype
        else:
            from xentcli.ops.logits.heads.steps import ComputedStep

            before.append(ComputedStep(layer, features, dtype := real))
    last = factors(head, dtype)._replace(
        classes=options.classes or classes, backward=bool(gradients), scale=steps.scale, cap=steps.cap
    )
    shared = opened.setdefault((option, head.transposed), SharedHead(option, head, room))
    projection = Projection(shared, last, *backend, before)
    projection.bias_factor = 1 / steps.scale if steps.scales_states else 1.0
    return [Projected(role, source, projection) for source in hidden]


def array_logits(
    context: Context, role: str, hidden: Sequence[Source], weight: Array, bias: Array | None
) -> list[Projected]:
    """Like `project`, for a `(classes, features)` head in memory whose gradient is wanted."""
    first, rows = hidden[0], max(prod(each.shape[:-1]) for each in hidden)
    _check_widths(hidden, len(first.shape) - 1)
    real = FLOAT64 if FLOAT64 in (first.dtype, weight.dtype) else FLOAT32
    classes, features = weight.shape
    factors = Factors(rows, features, classes, first.dtype, weight.dtype, False, real, True, first.on_device)
    projection = Projection(array_head(weight, bias), factors, context.backend.name, context.options.device)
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


def _find_steps(options: RowOptions, context: Context, option: str, hidden: Source) -> HeadSteps:
    given, flag = options.input_tensors()[option], "--" + option.partition("[")[0].replace("_", "-")
    if is_pattern(given):
        checkpoint = checkpoint_of(Container(given, {"": open_parts(given, option).joined()}))
    else:
        checkpoint = checkpoint_of(open_container(given, option))
    model = _model_of(checkpoint, context, options.plain_head)
    head = model.head() if model else plain_head(checkpoint, hidden, flag)
    if head.transposed and head.features >= LEAST_VOCABULARY:
        context.doubt(
            f"{hidden.name} has {head.features} values in a row, as the logits of {head.weight.name} would; "
            f"if it holds logits drop {flag}, else store the head as (classes, features)"
        )
    given_bias = None if options.head_bias is None else open_parts(options.head_bias, "head_bias").joined()
    head = head.with_bias(given_bias or head.bias)
    if model and not options.plain_head:
        return _own_steps(model, head, options, hidden, flag)
    if options.final_norm:
        raise BadInputError(
            f"{head.weight.name} is a plain head, which has no final norm; "
            f"give {flag} a model's folder, or drop --final-norm"
        )
    if model:
        require_width(hidden, head.weight, head.weight, flag)
    return HeadSteps(head)


def _model_of(checkpoint: Checkpoint, context: Context, plain: bool) -> "Model | None":
    key = checkpoint.selected
    if checkpoint.is_adapter and (
        key is None or (not plain and (".lora_" in key or may_be_head(checkpoint, key)))
    ):
        raise BadInputError(
            f"{checkpoint.name} holds an adapter, which has no head of its own; merge the adapter into its "
            "base model (in PEFT, merge_and_unload), and give the folder of the result"
        )
    if checkpoint.config.model_type is None:
        return None
    from xentcli.ops.logits.heads.model import Model

    return Model.named_by(checkpoint, context, plain)


def _own_steps(model: "Model", head: Head, options: RowOptions, hidden: Source, flag: str) -> HeadSteps:
    family, config, context = model.family, model.config, model.context
    layers = model.layers(head.features)
    first = next((layer for _, layer in layers if isinstance(layer, Head)), head)
    require_width(hidden, first.weight, head.weight, flag)
    final = family.final_norm and model.norm(family.final_norm, first.features, noted=options.final_norm)
    checks = [] if options.as_given else model.checks(final, layers, hidden, options.final_norm)
    if options.final_norm:
        if not final:
            raise BadInputError(
                f"{model.checkpoint.name} has no final norm that xent knows of; drop --final-norm, and give "
                "the states that the base model returns"
            )
        layers.insert(0, ("final_norm", final))

    scale = family.scale(config) if family.scale else 1.0
    if scale != 1 and isclose(options.temperature * scale, 1, rel_tol=2e-3):
        context.doubt(
            f"{model.checkpoint.name} divides its logits by {1 / scale:.6g}, which {flag} applies, so "
            f"--temperature {options.temperature:g} would do it again; drop it, or add --plain-head"
        )
    if family.scales_states and scale != 1 and head.bias is not None:
        # The product scales its sums and the bias alike.
        head = head.with_bias(model.changed(head.bias, model.read(head.bias) / scale))
    cap = (family.cap and not options.softcap and config.positive(family.cap)) or 0.0
    kept = int((family.cut and config.positive(family.cut)) or head.classes)
    steps = HeadSteps(
        head, checks, layers, scale, family.scales_states, cap, kept if kept < head.classes else None
    )
    if steps.names() != ["product"]:
        # Watch the config, so that a job is not resumed with other steps than it began with.
        context.input_paths.append(config.path)
    return steps
