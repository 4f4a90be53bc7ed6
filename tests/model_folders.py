"""Small model folders as transformers saves them, and their heads in extended precision."""

import json
import math

import numpy as np
import oracle
from safetensors.numpy import save_file

ERF = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)), otypes=[np.longdouble])
ACTIVATIONS = {
    "gelu": lambda x: x * ERF(x) / 2,
    "gelu_new": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def save_model(folder, members, shards=1, **config):
    folder.mkdir()
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    places = {key: files[n % shards] if shards > 1 else "model.safetensors" for n, key in enumerate(members)}
    for file in set(places.values()):
        save_file({key: members[key] for key in members if places[key] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def random(*shape, seed=0, around=0.0, spread=1.0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(around, spread, shape))


def normalised(states, weight, bias=None, epsilon=1e-6):
    """A LayerNorm if there is a bias, and else an RMSNorm."""
    x = oracle.exact(states)
    x = x if bias is None else x - x.mean(axis=-1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight + (
        0 if bias is None else bias
    )


def llama(classes, features):
    return {
        "model.embed_tokens.weight": random(classes, features, seed=1),
        "lm_head.weight": random(classes, features, spread=features**-0.5),
        "model.norm.weight": random(features, around=1, spread=0.3),
    }


def bert(classes, features):
    transform = "cls.predictions.transform"
    return {
        "bert.embeddings.word_embeddings.weight": random(classes, features, spread=features**-0.5),
        f"{transform}.dense.weight": random(features, features, seed=1, spread=features**-0.5),
        f"{transform}.dense.bias": random(features, seed=2),
        f"{transform}.LayerNorm.weight": random(features, seed=3, around=1, spread=0.3),
        f"{transform}.LayerNorm.bias": random(features, seed=4),
        "cls.predictions.bias": random(classes, seed=5),
    }


def bert_head(members, states, activation="gelu"):
    """What its matrix is given, and its logits."""
    matrix, dense, dense_bias, weight, norm_bias, bias = map(oracle.exact, members.values())
    inner = ACTIVATIONS[activation](oracle.exact(states) @ dense.T + dense_bias)
    given = normalised(inner, weight, norm_bias, 1e-12)
    return given, given @ matrix.T + bias
