"""What a Hugging Face `config.json` says about the model's head."""

import json
import os
from typing import Any, NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.formats.model_folder.files import is_model_folder
from xentcli.stores.protocol import Container

MAX_CONFIG_BYTES = 16 << 20
# The keys under which transformers' models cap their logits, and those under which they scale them.
SOFTCAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
FACTOR_KEYS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
DIVISOR_KEY = "logits_scaling"
# These use that key as a factor, where all others divide by it.
MULTIPLYING_MODELS = ("hyperclovax",)
# With tied embeddings these divide by the root of the width, which no key says.
T5_MODELS = ("t5", "longt5", "umt5", "switch_transformers")


class ModelConfig(NamedTuple):
    # As the user would write it.
    name: str
    settings: dict[str, Any]

    @property
    def vocabulary(self) -> int | None:
        size = self.settings.get("vocab_size")
        return size if type(size) is int else None

    @property
    def may_be_tied(self) -> bool:
        return self.settings.get("tie_word_embeddings") is not False

    def softcap(self) -> tuple[str, float] | None:
        """The key that caps the logits, and the `--softcap` that does the same."""
        # A model that does both scales first, where xent caps first.
        _, temperature = self.temperature() or ("", 1.0)
        return next(((key, cap * temperature) for key in SOFTCAP_KEYS if (cap := self._positive(key))), None)

    def temperature(self) -> tuple[str, float] | None:
        """The key that scales the logits, and the `--temperature` that does the same."""
        model = str(self.settings.get("model_type"))
        found = [(key, 1 / factor) for key in FACTOR_KEYS if (factor := self._positive(key))]
        if scale := self._positive(DIVISOR_KEY):
            found.append((DIVISOR_KEY, 1 / scale if model.startswith(MULTIPLYING_MODELS) else scale))
        scaled_t5 = model in T5_MODELS and self.settings.get("scale_decoder_outputs", self.may_be_tied)
        if scaled_t5 and (width := self._positive("d_model")):
            found.append(("d_model", width**0.5))
        return next(((key, temperature) for key, temperature in found if temperature != 1), None)

    def _positive(self, key: str) -> float | None:
        value: Any = self.settings.get(key)
        return float(value) if type(value) in (int, float) and 0 < value < 1e38 else None


def config_of(checkpoint: Container) -> ModelConfig:
    """That of a model folder, or of one of its weight files; for anything else one without settings."""
    name, path = checkpoint.name, checkpoint.path or ""
    if os.path.isfile(path) and os.path.basename(path).startswith("model"):
        name, path = os.path.dirname(name), os.path.dirname(path)
    name, file = os.path.join(name, "config.json"), os.path.join(path, "config.json")
    if not (path and is_model_folder(path) and os.path.isfile(file)):
        return ModelConfig(name, {})
    try:
        with open(file, "rb") as stream:
            settings = {**json.loads(stream.read(MAX_CONFIG_BYTES))}
        # A model that also sees or hears keeps its language model's settings one level down.
        return ModelConfig(name, settings | (settings.get("text_config") or {}))
    except OSError as error:
        raise BadInputError(f"{name} cannot be read ({error.strerror}); check its permissions") from None
    except (ValueError, TypeError, RecursionError):
        raise BadInputError(f"{name} is damaged; download or save the model again") from None
