"""A model's own head: its family's spec, filled in with the tensors and settings in its folder."""

import re
from collections import defaultdict
from typing import Self

import numpy as np

from xentcli.backends.row_steps import Norm, RowStep
from xentcli.dtypes import FLOAT64, Array, is_float, widen
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.checkpoint import Checkpoint, ModelConfig
from xentcli.ops.logits.heads.families import (
    FAMILIES,
    Activation,
    Delegate,
    DenseLayer,
    Family,
    HeadSpec,
    NormLayer,
)
from xentcli.ops.logits.heads.finding import QUANTISED_PARTS, Head, may_be_head, require_matrix
from xentcli.ops.logits.heads.steps import CameOutOfNorm, NotThroughNorm, StatesCheck
from xentcli.stores.boxes import whole
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.inputs import listing, require_numbers
from xentcli.stores.protocol import Source

PLAIN = "add --plain-head if the states need only a matrix and its bias, or store the model's logits"
# The modules that hold a whole language model. Most types also have one that is named after them.
HOLDERS = "model|transformer|language_model|text_model|llm|backbone|bert|roberta|deberta"
# Other tasks, such as classification, have other heads.
LANGUAGE_TASKS = "CausalLM|MaskedLM|ConditionalGeneration|PreTraining|BlockDiffusion|.*(To|2)Text"
ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


class UnknownHeadError(BadInputError):
    """Something beyond a matrix and a bias is missing, so --plain-head may still work."""


class Model:
    def __init__(self, checkpoint: Checkpoint, context: Context) -> None:
        self.checkpoint, self.context = checkpoint, context
        self.family, self.config, scope, types = _family_of(checkpoint.config)
        holders = "|".join([HOLDERS, *(re.escape(name.replace("-", "_")) for name in types)])
        holding = re.compile(rf"^{re.escape(scope)}(({holders})\.)*")
        self._keys: dict[str, list[str]] = defaultdict(list)
        for key in checkpoint.members:
            if key.startswith(scope):
                self._keys[holding.sub("", key)].append(key)

    @classmethod
    def named_by(cls, checkpoint: Checkpoint, context: Context, plain: bool) -> Self | None:
        """Returns None if `--head` means a plain head, which is found without the model's family."""
        key = checkpoint.selected
        try:
            model = cls(checkpoint, context)
            matrix = model.matrix_key()
        except UnknownHeadError:
            if plain or not (key is None or may_be_head(checkpoint, key)):
                return None
            raise
        return model if key in (None, matrix) or key in model.tied_keys() else None

    def tied_keys(self) -> list[str]:
        names = self.family.embeddings.split() if self.config.settings["tie_word_embeddings"] else ()
        return [key for name in names if (key := self._find(name, ".weight"))]

    def matrix_key(self) -> str:
        # A quantised matrix may go by other names, and must not be taken for a tied one.
        for part in ("weight", *QUANTISED_PARTS):
            if key := self._find(self.family.matrix, f".{part}"):
                return key.removesuffix(part) + "weight"
        if keys := self.tied_keys():
            return keys[0]
        tied = self.config.settings["tie_word_embeddings"]
        raise UnknownHeadError(
            f"{self.checkpoint.name} has no {self.family.matrix.split()[0]}.weight, and "
            f"{'no embeddings either' if tied else 'its embeddings are not tied to it'}; "
            "save the model with its head, or name a matrix and add --plain-head"
        )

    def head(self) -> Head:
        """Finds the matrix and bias. The bias is checked later, since the user may replace it."""
        bias = self._member(self.family.matrix, ".bias") or self._member(self.family.bias, "")
        if bias is not None and bias.shape[:-1] == (1,):
            bias = self.changed(bias, self.read(bias)[0])
        return Head(require_matrix(self.checkpoint, self.matrix_key()), False, bias)

    def layers(self, features: int) -> list[tuple[str, Head | RowStep]]:
        """Lists the dense layers, activations and norms before the matrix, in order, with their names."""
        found: list[tuple[str, Head | RowStep]] = []
        for layer in reversed(self.family.layers):
            if isinstance(layer, Activation):
                found.append((name := self._activation(layer), name))
            elif isinstance(layer, DenseLayer):
                found.append(("dense", dense := self._dense(layer, features)))
                features = dense.features
            elif norm := self.norm(layer, features):
                found.append(("norm", norm))
            else:
                raise self._lacks(layer.names, f"of {features} floats")
        return found[::-1]

    def checks(
        self,
        final: Norm | None,
        layers: list[tuple[str, Head | RowStep]],
        hidden: Source,
        applies_final: bool,
    ) -> list[StatesCheck]:
        """Returns checks that the hidden states were saved at the point where the head's steps begin."""
        checks: list[StatesCheck] = []
        states, model = f"the states of {hidden.name}", self.checkpoint.name
        own = dict(layers).get("norm")
        if isinstance(own, Norm) and len(own.weight) == hidden.shape[-1]:
            message = f"{states} have been through the norm in the head of {model} already; add --plain-head"
            checks.append(NotThroughNorm(own, message, self._other_norms(len(own.weight))))
        if final and not applies_final:
            message = (
                f"{states} cannot have come out of the final norm of {model}; add --final-norm if they were "
                "saved before it, or --plain-head if they need only the matrix, or check the model"
            )
            checks.append(CameOutOfNorm(final, message))
        elif final and (final.bias.any() or np.ptp(final.weight)):
            message = (
                f"{states} have been through the final norm of {model} already, as the last of transformers' "
                "hidden_states has; drop --final-norm"
            )
            checks.append(NotThroughNorm(final, message))
        return checks

    def norm(self, layer: NormLayer, features: int, noted: bool = True) -> Norm | None:
        """Loads the norm, or returns None if none of that width is stored. `noted` makes it a job input."""
        epsilon = layer.epsilon
        if isinstance(epsilon, str):
            epsilon = self.config.positive(epsilon) or 0.0
        weight, bias = np.ones(features), np.zeros(features)
        if layer.names:
            # The first BERT models have gamma and beta.
            gain = self._member(layer.names, ".weight", ".gamma")
            if gain is None:
                return None
            sources = gain, self._member(layer.names, ".bias", ".beta")
            for source, values in zip(sources, (weight, bias), strict=True):
                if source is None:
                    continue
                if noted:
                    self.context.reads([require_numbers(source)])
                if source.shape != (features,) or not is_float(source.dtype):
                    return None
                values[:] = self.read(source)
        return Norm(layer.centred, epsilon, weight + layer.offset, bias)

    def read(self, source: Source) -> Array:
        values = self.context.read_now(require_numbers(source), whole(source.shape), "head")
        return np.array(widen(values, FLOAT64))

    def changed(self, source: Source, values: Array) -> Source:
        """Returns a source of `values` that replaces `source`, which still counts as an input."""
        self.context.reads([source])
        return ArraySource(source.name, values.astype(FLOAT64 if source.dtype == FLOAT64 else np.float32))

    def _other_norms(self, features: int) -> list[Norm]:
        """The LayerNorms of that width that are not the head's."""
        own = " ".join(layer.names for layer in self.family.layers if isinstance(layer, NormLayer)).split()
        layers = {name.rpartition(".")[0] for name, keys in self._keys.items() if len(keys) == 1}
        names = sorted(name for name in layers.difference(own) if re.search(r"norm|\bln|_ln", name.lower()))
        found = (self.norm(NormLayer(name, 0.0, True), features, noted=False) for name in names)
        return [norm for norm in found if norm]

    def _dense(self, layer: DenseLayer, classes: int) -> Head:
        key = self._find(layer.names, ".weight")
        if key is None or (weight := require_matrix(self.checkpoint, key)).shape[0] != classes:
            raise self._lacks(layer.names, f"with {classes} rows")
        return Head(weight, False, None).with_bias(self._member(layer.names, ".bias"))

    def _activation(self, layer: Activation) -> str:
        name = str(self.config.settings.get(layer.key or "", layer.name))
        if name not in ACTIVATIONS:
            raise BadInputError(
                f"{self.config.name} has {layer.key} {name}, which xent does not compute; {PLAIN}"
            )
        return ACTIVATIONS[name]

    def _lacks(self, names: str, detail: str) -> BadInputError:
        return BadInputError(
            f"{self.checkpoint.name} has no {names.split()[0]}.weight {detail}, which is part of the head of "
            f"a {self.checkpoint.config.model_type} model; save the model with its head, or {PLAIN}"
        )

    def _find(self, names: str, *endings: str) -> str | None:
        keys = next(filter(None, (self._keys.get(n + end) for n in names.split() for end in endings)), None)
        if keys and len(keys) > 1:
            raise UnknownHeadError(
                f"{self.checkpoint.name} holds both {listing(keys)}, so its head is unclear; "
                "save the model again, or name a matrix and add --plain-head"
            )
        return keys[0] if keys else None

    def _member(self, names: str, *endings: str) -> Source | None:
        key = self._find(names, *endings)
        return None if key is None else self.checkpoint.members[key]


def _family_of(config: ModelConfig) -> tuple[Family, ModelConfig, str, list[str]]:
    """Returns the family, its language model's config and name prefix, and the nested model types."""
    for name in map(str, config.settings.get("architectures") or ()):
        if re.search(rf"For(?!({LANGUAGE_TASKS})$)[A-Z]|EncoderModel$", name):
            raise UnknownHeadError(
                f"{config.name} is of a {name}, whose logits are not a language model's; "
                "name its matrix, such as classifier.weight, after the folder, or add --plain-head"
            )
    types, scope = [str(config.model_type)], ""
    spec = _spec_of(types[-1], config)
    if isinstance(spec, Delegate):
        config, scope = config.section(spec.section), spec.scope
        types.append(config.model_type or str(spec.default_type))
        spec = _spec_of(types[-1], config)
    if not isinstance(spec, Family):
        problem = f"whose head xent cannot apply ({spec})" if spec else "which xent does not know"
        raise UnknownHeadError(f"{config.name} has model_type {types[-1]}, {problem}; {PLAIN}")
    own = config.section(spec.section)
    if spec.wraps:
        types.append(own.model_type or spec.wraps if own is not config else spec.wraps)
        if isinstance(inner := _spec_of(types[-1], own), Family):
            spec = spec._replace(final_norm=inner.final_norm, embeddings=inner.embeddings)
            spec = spec._replace(defaults={**inner.defaults, **spec.defaults})
    tied = config.is_tied(spec.section, spec.defaults.get("tie_word_embeddings", False))
    settings = {**spec.defaults, **own.settings, "tie_word_embeddings": tied}
    return spec, own._replace(settings=settings), scope, types


def _spec_of(model_type: str, config: ModelConfig) -> HeadSpec | None:
    spec = FAMILIES.get(model_type)
    if not (isinstance(spec, Family) and spec.variant):
        return spec
    key, other = spec.variant
    default = spec.defaults.get(key)
    return spec if bool(config.settings.get(key, default)) == bool(default) else other
