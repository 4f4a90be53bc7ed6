"""Steps before a model's product: its norms and activations, and checks of where the states come from.

What came out of a norm can be told by undoing its weights: `(state - bias) / weight` has a root mean
square of 1, or less where the epsilon counts, and after a LayerNorm a mean of 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xentcli.backends.products.protocol import HiddenRows
from xentcli.backends.row_steps import VALUES_AT_ONCE, Norm, RowStep
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, DType, widen
from xentcli.errors import doubt_error
from xentcli.ops.logits.heads.provider import states_buffer
from xentcli.ops.rows.band import Band

# How many float64 copies of its input a formula holds at once.
TEMPORARIES = 8
# This many evenly spread rows of each band are checked; fewer if they would exceed this many values.
SAMPLED_ROWS, SAMPLED_VALUES = 64, 1 << 16
# The model may have run in bfloat16, whatever the states are stored in: this allows for four roundings.
ROUNDING, LEAST_FLOAT16 = 2**-6, 2**-24
# No model's states are smaller than this before its final norm, so the epsilon shrinks none by more.
LEAST_MEAN_SQUARE = 4e-6
# This many different rows, all this near to a root mean square of 1, cannot be a coincidence.
ENOUGH_ROWS, NEAR = 5, 0.02


@dataclass
class ComputedStep:
    """A norm or an activation."""

    step: RowStep
    features: int
    dtype: DType

    def host_bytes(self, rows: int) -> int:
        # Twice, because a device that shares the host's memory has a copy of what it is given.
        states = 2 * rows * self.features * self.dtype.itemsize
        return states + TEMPORARIES * max(VALUES_AT_ONCE, self.features) * FLOAT64.itemsize

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        states = states_buffer(band, slot, self.features, self.dtype)
        band.backend.apply_step(self.step, hidden.values, hidden.live, states)
        return states


@dataclass
class StatesCheck(ABC):
    """A step that changes nothing. It sees neither ignored rows nor rows of zeros, which are padding."""

    norm: Norm
    message: str

    @abstractmethod
    def refuses(self, states: Array) -> bool: ...

    @property
    def sampled_rows(self) -> int:
        return max(2 * ENOUGH_ROWS, min(SAMPLED_ROWS, SAMPLED_VALUES // len(self.norm.weight)))

    def host_bytes(self, rows: int) -> int:
        return TEMPORARIES * min(rows, self.sampled_rows) * len(self.norm.weight) * FLOAT64.itemsize

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        chosen = hidden.live[:: -(-len(hidden.live) // self.sampled_rows)]
        states = widen(np.stack([to_host(hidden.values[int(row)]) for row in chosen]), FLOAT64)
        states = states[np.isfinite(states).all(axis=1) & states.any(axis=1)]
        with np.errstate(all="ignore"):
            if len(states) and self.refuses(states):
                raise doubt_error(self.message)
        return hidden.values


class CameOutOfNorm(StatesCheck):
    def refuses(self, states: Array) -> bool:
        norm = self.norm
        # Dividing by a weight near 0 magnifies rounding, which `error` allows for.
        weight = np.where(norm.weight == 0, 1e-100, norm.weight)
        undone = (states - norm.bias) / weight
        error = (ROUNDING * (np.abs(states) + np.abs(norm.bias)) + LEAST_FLOAT16) / np.abs(weight)
        too_large = _root_mean_square(np.maximum(np.abs(undone) - error, 0)) > 1 + ROUNDING
        least = (1 - ROUNDING) / np.sqrt(1 + norm.epsilon / LEAST_MEAN_SQUARE)
        too_small = _root_mean_square(np.abs(undone) + error) < least
        off_centre = norm.centred & (np.abs(undone.mean(axis=1)) > error.mean(axis=1) + ROUNDING)
        return bool((too_large | off_centre).any() or too_small.mean() > 0.5)


@dataclass
class NotThroughNorm(StatesCheck):
    # Norms that the states may have come out of. In a model that is hardly trained, all are alike.
    others: Sequence[Norm] = ()

    def refuses(self, states: Array) -> bool:
        return _surely_from(self.norm, states) and not any(_surely_from(n, states) for n in self.others)


def _surely_from(norm: Norm, states: Array) -> bool:
    undone = np.where(norm.weight != 0, (states - norm.bias) / norm.weight, 0)
    sizes = _root_mean_square(undone)
    is_centred = not norm.centred or (np.abs(undone.mean(axis=1)) < NEAR).all()
    different = len({row.tobytes() for row in states})
    return bool(different >= ENOUGH_ROWS and (np.abs(sizes - 1) < NEAR).all() and is_centred)


def _root_mean_square(values: Array) -> Array:
    return np.sqrt((values * values).mean(axis=1))
