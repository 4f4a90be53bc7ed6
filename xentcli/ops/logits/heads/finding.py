"""Finding a head's matrix and bias without a known model type, and checking those of any head."""

import re
from typing import NamedTuple

from xentcli.dtypes import dtype_name, is_float
from xentcli.errors import BadInputError
from xentcli.ops.logits.heads.checkpoint import Checkpoint
from xentcli.stores.inputs import listing, require_numbers
from xentcli.stores.protocol import Source

USUAL_WEIGHT, USUAL_BIAS = "lm_head.weight", "lm_head.bias"
# What GPTQ, AWQ, compressed-tensors, bitsandbytes and MLX store beside, or in place of, a layer's weight.
QUANTISED_PARTS = (
    "qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB",
)  # fmt: skip
DEQUANTISE = "save the dequantised matrix as floats, or use the head of the unquantised model"


class Head(NamedTuple):
    """A matrix and its bias. A dense layer is one too, whose classes are the next step's features."""

    weight: Source
    # It is stored as `(features, classes)`.
    transposed: bool
    bias: Source | None

    @property
    def classes(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def features(self) -> int:
        return self.weight.shape[not self.transposed]

    @property
    def sources(self) -> list[Source]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def with_bias(self, bias: Source | None) -> "Head":
        if bias is not None and not (require_numbers(bias).shape == (self.classes,) and is_float(bias.dtype)):
            raise BadInputError(
                f"{bias.name} is {dtype_name(bias.dtype)} of shape {bias.shape}, but the bias of "
                f"{self.weight.name} is {self.classes} floats, one for each class; give those as --head-bias"
            )
        return self._replace(bias=bias)


def plain_head(checkpoint: Checkpoint, hidden: Source, flag: str) -> Head:
    """Finds the matrix and bias. The bias is not checked yet, since the user may replace it."""
    members = checkpoint.members
    key = _head_member(checkpoint, hidden, flag) if checkpoint.selected is None else checkpoint.selected
    weight = require_matrix(checkpoint, key)
    # A model's own head has its classes first.
    may_be_transposed = key != USUAL_WEIGHT and hidden.shape[-1] != checkpoint.config.vocabulary
    transposed = may_be_transposed and weight.shape[1] != hidden.shape[-1] == weight.shape[0]
    if not transposed:
        require_width(hidden, weight, weight, flag)
    bias = members.get(key.removesuffix("weight") + "bias") if key.rpartition(".")[2] == "weight" else None
    if bias is None and USUAL_WEIGHT not in members and checkpoint.config.is_tied("text_config", True):
        bias = members.get(USUAL_BIAS)
    return Head(weight, transposed, bias)


def _head_member(checkpoint: Checkpoint, hidden: Source, flag: str) -> str:
    """Picks the head's matrix when the user has named a whole checkpoint."""
    config, members = checkpoint.config, checkpoint.members
    if USUAL_WEIGHT in members:
        return USUAL_WEIGHT
    # A quantised head may go by other names, and must not be taken for a tied one.
    _refuse_quantised(checkpoint, USUAL_WEIGHT)
    may_be_tied, vocabulary = config.is_tied("text_config", True), config.vocabulary
    matrices = {key: member.shape for key, member in members.items() if len(member.shape) == 2}
    tall = [key for key, shape in matrices.items() if vocabulary in (None, shape[0])]
    # A lone matrix of another width is refused later, by name.
    fitting = [key for key in tall if matrices[key][1] == hidden.shape[-1]] or tall
    if len(fitting) == 1 and may_be_tied:
        return fitting[0]
    if not (candidates := sorted(fitting or matrices, key=lambda key: -matrices[key][0])):
        raise BadInputError(f"{checkpoint.name} holds no matrix that could be a head; check {flag}")
    reason = (
        "no single member fits" if may_be_tied else f"{config.name} says that its embeddings are not tied"
    )
    raise BadInputError(
        f"{checkpoint.name} has no {USUAL_WEIGHT}, and {reason}; its head could be "
        f"{listing([f'{key} {matrices[key]}' for key in candidates])}: "
        f"name it, as in {flag} {checkpoint.name}/{candidates[0]}"
    )


def may_be_head(checkpoint: Checkpoint, key: str) -> bool:
    """Guesses from its name and shape whether a member is the head of a model of unknown family."""
    shape = checkpoint.members[key].shape
    is_named_so = re.search(r"(lm_head|embed_out|embed_tokens|word_embeddings|wte|shared)\.weight$", key)
    return len(shape) == 2 and (shape[0] == checkpoint.config.vocabulary or bool(is_named_so))


def require_matrix(checkpoint: Checkpoint, key: str) -> Source:
    _refuse_quantised(checkpoint, key)
    weight = require_numbers(checkpoint.members[key])
    if not is_float(weight.dtype):
        raise BadInputError(f"{weight.name} has dtype {weight.dtype}, but a head holds floats; convert it")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise BadInputError(f"{weight.name} has shape {weight.shape}, but a head is a matrix; check its name")
    return weight


def _refuse_quantised(checkpoint: Checkpoint, key: str) -> None:
    weight = checkpoint.members.get(key)
    if weight is not None and not weight.refusal and (weight.opaque or weight.dtype.kind in "iu"):
        kind = weight.opaque or dtype_name(weight.dtype)
        raise BadInputError(f"{weight.name} has dtype {kind}, so it is a quantised head; {DEQUANTISE}")
    for part in QUANTISED_PARTS if key.endswith(".weight") else ():
        if (name := key.removesuffix("weight") + part) in checkpoint.members:
            raise BadInputError(f"{checkpoint.name} holds {name}, so its head is quantised; {DEQUANTISE}")


def require_width(hidden: Source, first: Source, last: Source, flag: str) -> None:
    """Checks the states' width. `first` and `last` are the matrices that they meet, features last."""
    width, wanted = hidden.shape[-1], first.shape[1]
    if width == wanted:
        return
    if width == last.shape[0]:
        raise BadInputError(
            f"{hidden.name} has {width} values in a row, as many as {last.name} has classes; "
            f"if it holds logits drop {flag}, else give the hidden states, of width {wanted}"
        )
    if width == last.shape[1]:
        raise BadInputError(
            f"{hidden.name} has width {width}, as if it had been through {first.name}; if so add "
            f"--plain-head, else give the hidden states, of width {wanted}"
        )
    raise BadInputError(
        f"{first.name} has shape {first.shape}, but {hidden.name} of shape {hidden.shape} needs a head "
        f"of shape (classes, {width}); give the head of the model that made these hidden states, "
        "and store them with their width on the last axis"
    )
