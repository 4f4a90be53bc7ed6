"""Telling by its name that a file holds a model's weights, or an optimiser's state."""

import posixpath
import re

from xentcli.stores.paths import suffix

SUFFIXES = (
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp", ".gguf", ".onnx", ".onnx_data", ".h5",
    ".hdf5", ".keras", ".msgpack", ".ot", ".pb", ".tflite", ".mlmodel", ".pdparams", ".nemo", ".flashpack",
    ".npy", ".npz",
)  # fmt: skip
# Trainers and tokenisers save these with the same endings.
OTHER_STATE = r"training_args|scheduler|scaler|rng_state|random_states|sampler|dl_state|tokeni[sz]er|vocab"


def holds_weights(path: str) -> bool:
    return suffix(path) in SUFFIXES and not re.match(OTHER_STATE, posixpath.basename(path))
