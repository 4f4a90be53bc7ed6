"""The terms in which families.py describes what a model does between its hidden states and its logits.

A layer is named without `.weight`, and without the names of the modules that hold the whole language
model, such as `model.`. Of several names or keys in one string, the first that the model has counts.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from xentcli.ops.logits.heads.config import ModelConfig


class NormLayer(NamedTuple):
    # Empty for a norm without weights.
    names: str
    # A number, or its keys in the config.
    epsilon: float | str
    # A LayerNorm is; an RMSNorm is not.
    centred: bool
    # Added to the stored weights.
    offset: float = 0.0


class DenseLayer(NamedTuple):
    names: str


class Activation(NamedTuple):
    # As transformers calls it, unless the config names one under `key`.
    name: str
    key: str | None = None


class Family(NamedTuple):
    # The last step of the base model, where that is a norm that no layer owns.
    final_norm: NormLayer | None = None
    # From the base model's hidden states to what the matrix is given.
    layers: tuple[DenseLayer | Activation | NormLayer, ...] = ()
    matrix: str = "lm_head"
    # They stand in for a matrix that is not stored, if the config ties them to it.
    embeddings: str = "embed_tokens"
    # The whole name of a tensor that stands in for the matrix's own bias.
    bias: str = ""
    # The factor of the logits. With `scales_states` it comes before the product, and so misses any bias.
    scale: Callable[[ModelConfig], float] | None = None
    scales_states: bool = False
    # The keys of the cap, and of the number of classes that are kept.
    cap: str | None = None
    cut: str | None = None
    # The part of the config that has the language model's keys, where there is such a part.
    section: str = "text_config"
    # Of a wrapper around any language model, whose final norm and embeddings it has: the default type.
    wraps: str | None = None
    # A key, and the row that applies if the config turns it on or off, against its default.
    variant: "tuple[str, Row] | None" = None
    # What the keys mean when the config lacks them.
    defaults: Mapping[str, Any] = {}

    def but(self, **changes: Any) -> Self:
        """Keywords that are no fields are defaults. `tied` is short for `tie_word_embeddings`."""
        fields = {name: changes.pop(name) for name in self._fields if name in changes}
        defaults = {"tie_word_embeddings" if key == "tied" else key: value for key, value in changes.items()}
        return self._replace(**fields, defaults={**self.defaults, **defaults})


class Delegate(NamedTuple):
    """A model whose logits are those of another that it holds."""

    section: str
    default_type: str | None = None
    # What the names of that one's tensors start with.
    scope: str = ""


# A string says why xent cannot apply the head.
Row = Family | Delegate | str


def rms_norm(names: str, epsilon: float | str = "rms_norm_eps", offset: float = 0.0) -> NormLayer:
    return NormLayer(names, epsilon, False, offset)


def layer_norm(names: str, epsilon: float | str = "layer_norm_eps", offset: float = 0.0) -> NormLayer:
    return NormLayer(names, epsilon, True, offset)


def times(key: str) -> Callable[[ModelConfig], float]:
    return lambda config: config.positive(key) or 1.0


def over(key: str) -> Callable[[ModelConfig], float]:
    return lambda config: 1 / (config.positive(key) or 1.0)
