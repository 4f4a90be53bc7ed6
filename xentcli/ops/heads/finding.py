"""From what `--head` names to the tensors of a head, checked against the hidden states."""

from typing import Any, NamedTuple

from xentcli.dtypes import dtype_name, is_float
from xentcli.errors import BadInputError
from xentcli.ops.heads.config import ModelConfig, config_of
from xentcli.stores.inputs import is_pattern, listing, open_container, open_parts, require_numbers
from xentcli.stores.protocol import Container, Source

USUAL_WEIGHT, USUAL_BIAS = "lm_head.weight", "lm_head.bias"
# What GPTQ, AWQ, compressed-tensors, bitsandbytes and MLX store beside, or in place of, a layer's weight.
QUANTISED_PARTS = (
    "qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB",
)  # fmt: skip
DEQUANTISE = "save the dequantised matrix as floats, or use the head of the unquantised model"


class Head(NamedTuple):
    weight: Source
    # It is stored as `(features, classes)`.
    transposed: bool
    bias: Source | None
    config: ModelConfig
    # Members of the checkpoint that look like this head's bias, where none is known to be.
    unused_biases: list[str]

    @property
    def classes(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def features(self) -> int:
        return self.weight.shape[not self.transposed]

    @property
    def sources(self) -> list[Source]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def warnings(self, capped: bool, scaled: bool) -> list[str]:
        """What the model does to its logits that the job leaves out, unless it caps or scales them."""
        found = []
        if not capped and (cap := self.config.softcap()):
            found.append(f"{self.config.name} caps the logits ({cap[0]}); add --softcap {cap[1]:.9g}")
        if not scaled and (scale := self.config.temperature()):
            found.append(
                f"{self.config.name} scales the logits ({scale[0]}); add --temperature {scale[1]:.9g}, "
                "unless the hidden states are scaled already"
            )
        if self.unused_biases:
            found.append(
                f"{self.weight.name} is used without a bias, but {listing(self.unused_biases)} would fit; "
                "if it is the head's, give it as --head-bias"
            )
        return found


def find_head(given: Any, given_bias: Any, option: str, hidden: Source) -> Head:
    """`option` is the head's keyword. Both `given` values are what the user gave, the bias maybe None."""
    flag = "--" + option.replace("_", "-")
    if is_pattern(given):
        checkpoint = Container(given, {"": open_parts(given, option).joined()})
    else:
        checkpoint = open_container(given, option)
    config, members = config_of(checkpoint), checkpoint.members
    chosen = list(checkpoint.chosen)
    key = chosen[0] if len(chosen) == 1 else _head_member(checkpoint, config, hidden, flag)
    _refuse_quantised(checkpoint, key)
    weight = require_numbers(members[key])
    if not is_float(weight.dtype):
        raise BadInputError(f"{weight.name} has dtype {weight.dtype}, but a head holds floats; convert it")
    transposed = _is_transposed(weight, key, config, hidden, flag)
    classes = weight.shape[transposed]

    bias = _bias_member(checkpoint, key, config) if given_bias is None else _lone_bias(given_bias)
    if bias is not None:
        _check_bias(require_numbers(bias), weight, classes)
    unused = [
        member.name
        for name, member in (members if bias is None else {}).items()
        if name.endswith("bias") and member.shape == (classes,) == (config.vocabulary,)
    ]
    return Head(weight, transposed, bias, config, unused)


def _head_member(checkpoint: Container, config: ModelConfig, hidden: Source, flag: str) -> str:
    """The member that a whole checkpoint stands for."""
    if USUAL_WEIGHT in checkpoint.members:
        return USUAL_WEIGHT
    # A quantised head may go by other names, and must not be taken for a tied one.
    _refuse_quantised(checkpoint, USUAL_WEIGHT)
    matrices = {key: member.shape for key, member in checkpoint.members.items() if len(member.shape) == 2}
    tall = [key for key, shape in matrices.items() if config.vocabulary in (None, shape[0])]
    wide = [key for key, shape in matrices.items() if shape[1] == hidden.shape[-1]]
    fitting = [key for key in tall if key in wide]
    if len(fitting) == 1 and config.may_be_tied:
        return fitting[0]
    if not fitting and len(tall) == 1 and config.may_be_tied:
        return tall[0]  # to be refused for its width or dtype, by name
    candidates = fitting or sorted(wide or tall or matrices, key=lambda key: -matrices[key][0])
    if not candidates:
        raise BadInputError(f"{checkpoint.name} holds no matrix that could be a head; check {flag}")
    if not config.may_be_tied:
        reason = f"{config.name} says that its embeddings are not tied"
    elif fitting:
        reason = f"{len(fitting)} of its members fit {hidden.name}"
    else:
        reason = f"no member has shape ({config.vocabulary or 'classes'}, {hidden.shape[-1]})"
    raise BadInputError(
        f"{checkpoint.name} has no {USUAL_WEIGHT}, and {reason}; its head could be "
        f"{listing([f'{key} {matrices[key]}' for key in candidates])}: "
        f"name it, as in {flag} {checkpoint.name}/{candidates[0]}"
    )


def _refuse_quantised(checkpoint: Container, key: str) -> None:
    weight = checkpoint.members.get(key)
    if weight is not None and not weight.refusal and (weight.opaque or weight.dtype.kind in "iu"):
        kind = weight.opaque or dtype_name(weight.dtype)
        raise BadInputError(f"{weight.name} has dtype {kind}, so it is a quantised head; {DEQUANTISE}")
    for part in QUANTISED_PARTS if key.endswith(".weight") else ():
        if (name := key.removesuffix("weight") + part) in checkpoint.members:
            raise BadInputError(f"{checkpoint.name} holds {name}, so its head is quantised; {DEQUANTISE}")


def _is_transposed(weight: Source, key: str, config: ModelConfig, hidden: Source, flag: str) -> bool:
    features = hidden.shape[-1]
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise BadInputError(
            f"{weight.name} has shape {weight.shape}, but a head is a matrix (classes, {features}); "
            f"check {flag}"
        )
    if weight.shape[1] == features:
        return False
    if weight.shape[0] != features:
        raise BadInputError(
            f"{weight.name} has shape {weight.shape}, but {hidden.name} of shape {hidden.shape} needs a head "
            f"of shape (classes, {features}); give the head of the model that made these hidden states, "
            "and store them with their width on the last axis"
        )
    # A model's own head has its classes first, so an input as wide as that is no hidden state.
    if key == USUAL_WEIGHT or features == config.vocabulary:
        raise BadInputError(
            f"{hidden.name} has {features} values in a row, as many as {weight.name} has classes; "
            f"if it holds logits drop {flag}, else give the hidden states, of width {weight.shape[1]}"
        )
    return True


def _bias_member(checkpoint: Container, key: str, config: ModelConfig) -> Source | None:
    members = checkpoint.members
    own = members.get(key.removesuffix("weight") + "bias") if key.rpartition(".")[2] == "weight" else None
    tied = USUAL_WEIGHT not in members and config.may_be_tied
    return members.get(USUAL_BIAS) if own is None and tied else own


def _lone_bias(given: Any) -> Source:
    return open_parts(given, "head_bias").joined()


def _check_bias(bias: Source, weight: Source, classes: int) -> None:
    if bias.shape != (classes,) or not is_float(bias.dtype):
        raise BadInputError(
            f"{bias.name} is {dtype_name(bias.dtype)} of shape {bias.shape}, but the bias of "
            f"{weight.name} is {classes} floats, one for each class; give those as --head-bias"
        )
