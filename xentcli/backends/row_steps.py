"""Norms and activations of hidden states, and how the host computes them, in float64."""

import math
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from xentcli.dtypes import FLOAT64, Array, widen

# This many values stay in the cache, along with a formula's few temporaries.
VALUES_AT_ONCE = 1 << 14
ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu")


class Norm(NamedTuple):
    """`x / sqrt(mean(x^2) + epsilon) * weight + bias`, where x is a row, less its mean if `centred`."""

    centred: bool
    epsilon: float
    # These two are float64, on the host.
    weight: Array
    bias: Array


# A norm, or one of the `ACTIVATIONS`.
RowStep: TypeAlias = Norm | str


@np.errstate(all="ignore")
def apply_on_host(step: RowStep, values: Array, live: Array, out: Array) -> None:
    at_once = max(1, VALUES_AT_ONCE // values.shape[1])
    for start in range(0, len(live), at_once):
        row_indices = live[start : start + at_once]
        x = widen(values[row_indices], FLOAT64)
        out[row_indices] = _normalised(step, x) if isinstance(step, Norm) else x * _gate(step, x)


def _normalised(norm: Norm, x: Array) -> Array:
    if norm.centred:
        x -= x.mean(axis=1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.epsilon) * norm.weight + norm.bias


def _gate(activation: str, x: Array) -> Array:
    """The share of x that the activation lets through."""
    if activation == "relu":
        return x > 0
    if activation == "gelu":
        tail = _normal_tail(np.abs(x))
        return np.where(x < 0, tail, 1 - tail)
    if activation == "gelu_tanh":
        x = math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
    return 1 / (1 + np.exp(-x))


def _normal_tail(x: Array) -> Array:
    """The chance that a standard normal value exceeds x >= 0, to a relative 1e-11. NumPy has no erf."""
    t = (4 - x) / (4 + x)
    total = np.zeros_like(x)
    for coefficient in _tail_polynomial():
        total *= t
        total += coefficient
    return total * np.exp(-0.5 * x * x)


@cache
def _tail_polynomial() -> Array:
    """Fits a polynomial in t = (4 - x) / (4 + x) to the tail times exp(x^2 / 2), for x up to 36."""
    t = 0.1 + 0.9 * np.cos(np.linspace(0, math.pi, 17))
    smooth = [math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in 4 * (1 - t) / (1 + t)]
    return np.linalg.solve(np.vander(t), smooth)
