"""What a backend computes, and the values that it is given.

Every array is C-contiguous, in native byte order and never empty. It is a NumPy array, or a
DeviceArray in the backend's own `memory`. A block of logits is `(outer, classes, inner)`; its row
`o * inner + i` is `[o, :, i]`. Calls come from several threads at once and return when the
outputs are filled.

A row's results must not depend on which other rows share its block, or on where in memory the
block lies: that is what makes outputs the same bits under any budget or thread count. The order
of a row's sums may depend on `RowMath` and on the tile's width and dtype alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from xentcli.device_array import Memory
from xentcli.dtypes import BYTE, Array, DType, on_device

UpdateOp = Literal["assign", "add", "sub", "lerp"]


class RowMath(NamedTuple):
    """The constants of a row job; docs/mathematics.md has the formulas."""

    op: Literal["softmax", "loss", "compare"]
    classes: int
    # The least precision of the arithmetic: float32 or float64.
    real: DType
    # The whole tensor has inner > 1. A block of it may still have inner == 1.
    strided: bool = False
    log: bool = False
    temperature: float = 1.0
    softcap: float = 0.0  # 0 is none
    from_probs: bool = False
    smoothing: float = 0.0
    z_loss: float = 0.0
    # Multiplies the gradient alone: 1 / sum(weight) for a mean.
    gradient_scale: float = 1.0
    # `(classes,)` of dtype `real`; the same object for all blocks of a job.
    class_weights: Array | None = None


@dataclass(slots=True)
class Rows:
    """A block's per-row inputs and outputs, each flat of length `outer * inner` or None."""

    outer: int
    inner: int
    # In: int64 in [0, classes), or negative for an ignored row. Absent with dense labels.
    labels: Array | None = None
    # In: float64 sample weights; 0 ignores the row. For compare they are only 0 or 1.
    weights: Array | None = None
    # Out, of dtype `real`: the loss or KL; 0 in an ignored row, NaN in a non-finite one.
    values: Array | None = None
    # Out, int32: the largest stored logit's class, the lowest of ties; -1 in a non-finite row.
    predicted: Array | None = None
    # Out: the same for compare's candidate.
    other_predicted: Array | None = None
    # Out, `(outer, K, inner)`, tiled softmax only. Once all tiles are reduced, `top_logits` (of
    # dtype `real`) holds the K largest stored values, largest first, ties to the lower class; the
    # caller then emits it as a tile. After `finish`, `top_indices` (int32) holds their classes, or
    # -1 in a non-finite row.
    top_logits: Array | None = None
    top_indices: Array | None = None


class Tile(NamedTuple):
    """Classes `start` to `start + width` of a block; each array is `(outer, width, inner)`.

    Each array may have any of the four float dtypes.
    """

    start: int
    logits: Array
    # Dense labels, or compare's candidate.
    other: Array | None = None
    # To fill with the softmax or the gradient.
    output: Array | None = None

    @property
    def label_tolerance(self) -> float:
        """By how much dense labels may miss a sum of 1."""
        return 1e-2 if self.other is not None and self.other.itemsize == 2 else 1e-3


class Totals(NamedTuple):
    """Sums over a block. Row sums leave out ignored rows; counts are whole numbers."""

    value_sum: float = 0.0  # of the loss or KL
    dense_weight_sum: float = 0.0  # of s * sum_c w_c * y_c, with dense labels
    nll_sum: float = 0.0  # of plain lse - z_label, with sparse labels
    other_nll_sum: float = 0.0  # the same for compare's candidate
    # Finite rows whose predicted class is the sparse label, or for compare the candidate's.
    matches: float = 0
    ignored: float = 0
    # Rows whose loss or KL is NaN or infinite; for softmax, rows that give NaN.
    nonfinite: float = 0
    # Dense rows whose sum misses 1 by more than their tolerance.
    unnormalised: float = 0
    # Finite values that became infinite in the output's dtype.
    overflowed: float = 0
    # Non-zero values of a float16 gradient, or non-zero steps of a float update...
    nonzero: float = 0
    # ...and those of them that rounding took away.
    rounded_away: float = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(self, other, strict=True)))


class TiledRows(ABC):
    """Rows whose classes come in tiles: `reduce` each in order, `emit` if need be, `finish`."""

    @abstractmethod
    def reduce(self, tile: Tile) -> None:
        """Merge the tile into the rows' statistics."""

    @abstractmethod
    def emit(self, tile: Tile) -> None:
        """Fill `tile.output`, or for compare add the tile's terms of the KL.

        These tiles may be cut otherwise than the reduced ones; that must not change an output value.
        """

    @abstractmethod
    def finish(self) -> Totals:
        """Fill the per-row outputs."""


class Backend(ABC):
    """A backend's module has `open_backend(device: int) -> Backend` and `describe() -> str`.

    Both raise XentError, with the remedy, where the backend or device is unavailable.
    """

    # What computes, for the summary: an instruction set or a device's name.
    device: str
    # False if blocks should be read into `allocate`d memory in place of being mapped.
    reads_mapped = True
    # Bytes of input in a block, where the budget allows: enough to hide Python and any launch.
    block_bytes = 16 << 20

    # None where the host computes.
    memory: Memory | None = None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array where the backend computes, for values that pass from one call to the next."""
        return np.empty(shape, dtype) if self.memory is None else self.memory.empty(shape, dtype)

    def place(self, array: Array) -> Array:
        """The values where the backend computes, copied only if they are not there already."""
        if self.memory is None or on_device(array):
            return array
        placed = self.memory.empty(array.shape, array.dtype)
        placed[...] = array
        return placed

    def allocate(self, nbytes: int) -> Array:
        """Host memory for block buffers, as a flat uint8 array."""
        return np.empty(nbytes, BYTE)

    @abstractmethod
    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        """A bound on the host memory that one thread's calls take, beside their arguments."""

    @abstractmethod
    def tiled(self, math: RowMath, rows: Rows) -> TiledRows: ...

    def whole(self, math: RowMath, rows: Rows, tile: Tile) -> Totals:
        """All three steps on whole rows; backends override this to fuse them."""
        state = self.tiled(math, rows)
        state.reduce(tile)
        if tile.output is not None or math.op == "compare":
            state.emit(tile)
        return state.finish()

    @abstractmethod
    def update(
        self, op: UpdateOp, scale: float, real: DType, params: Array | None, update: Array, output: Array
    ) -> Totals:
        """Fill `output`, which may be `params` itself. All are flat; `params` is None for assign.

        Either all three have one integer or bool dtype, `scale` is 1 and sums wrap; or each has any
        float dtype. Floats are computed in `real` with no fused multiply-add and no flush of
        subnormals, and rounded once. A step is `scale * update`, or `scale * (update - params)` for
        lerp; it is rounded away if the output equals params (0 for assign). A value overflowed if
        finite inputs gave an infinite output.
        """
