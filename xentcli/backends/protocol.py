"""What a backend computes, and the values that it is given.

Every array is C-contiguous, in native byte order and never empty. It is a NumPy array, or a
DeviceArray in the backend's own `memory`. A tile of logits is `(outer, classes, inner)`; its row
`o * inner + i` is `[o, :, i]`. Calls come from several threads at once and return when the
outputs are filled.

A row's results must not depend on which other rows share its band, or on where in memory the
tile lies: that is what makes outputs the same bits under any budget or thread count. The order
of a row's sums may depend on `RowMath` and on the tile's width and dtype alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xentcli.backends import schema
from xentcli.backends.schema import Has, TargetKind
from xentcli.backends.schema import Totals as Totals
from xentcli.device_array import Memory, on_device
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType

if TYPE_CHECKING:
    from xentcli.backends.exact_sums import Key
    from xentcli.backends.products.protocol import Factors, Multiplier
    from xentcli.backends.row_steps import RowStep
    from xentcli.backends.terms import Terms, UpdateCounts


class RowMath(NamedTuple):
    """The constants of a row job; docs/mathematics.md has the formulas."""

    # What the logits are scored against: nothing, labels, a second tile of logits, or a top k.
    target: TargetKind
    classes: int
    # The least precision of the arithmetic, from `least_real`.
    real: DType
    # The whole tensor has inner > 1. A band of it may still have inner == 1.
    strided: bool = False
    log: bool = False
    temperature: float = 1.0
    softcap: float = 0.0  # 0 means no cap
    from_probs: bool = False
    smoothing: float = 0.0
    z_loss: float = 0.0
    # This multiplies only the gradient. For a mean it is 1 / sum(weight).
    gradient_scale: float = 1.0
    # `(classes,)` of dtype `real`; the same object for all blocks of a job.
    class_weights: Array | None = None
    # Rows with this label are ignored. So are those whose label is no class, but `stray_labels` counts them.
    ignore_index: int | None = None
    # K, if the target is a top k.
    listed: int = 0
    # One of `schema.DIVERGENCES`, and the reference's weight in the mixture of "js".
    divergence: str = "kl"
    beta: float = 0.5


@dataclass(slots=True, eq=False, repr=False)
class Rows:
    """A band's per-row inputs and outputs, each flat of length `outer * inner` unless it says otherwise."""

    outer: int
    inner: int
    # In: sparse labels, of any integer dtype.
    labels: Array | None = None
    # In: float64 sample weights; 0 ignores the row.
    weights: Array | None = None
    # Out: those of `schema.COLUMNS` that are wanted. In an ignored row floats are 0 and integers -1, and
    # in a non-finite one NaN and -1, but `match` is 0. An unsigned array has its largest value for -1.
    columns: dict[str, Array] = field(default_factory=dict)

    # In: the rising int64 ends of segments of the rows, the last of which is the number of rows. Out: their
    # table, as segments.py describes it, of the job's `schema.segment_sums`. Both are on the host.
    segment_ends: Array | None = None
    segment_table: Array | None = None

    # In, `(rows, K)`, with a top k as the target: int32 classes, ascending, without repeats and padded
    # with `schema.NO_CLASS`; and their float64 probabilities, which are 0 for padding.
    listed_classes: Array | None = None
    listed_probabilities: Array | None = None
    # In, with those: the float64 probability that is left for the other classes, and the int32 argmax.
    tail: Array | None = None
    reference_top: Array | None = None

    # Out, `(outer, K, inner)`, tiled softmax only. Once all tiles are reduced, `top_logits` (of
    # dtype `real`) holds the K largest stored values, largest first, ties to the lower class; the
    # caller then emits it as a tile. After `finish`, `top_indices` (int32) holds their classes, or
    # -1 in an ignored or non-finite row.
    top_logits: Array | None = None
    top_indices: Array | None = None


class Tile(NamedTuple):
    """Classes `start` to `start + width` of a band; each array is `(outer, width, inner)`.

    `schema.OPERANDS` has the dtypes. Integers are for probabilities alone: an input needs `from_probs`,
    and an output gets round(255 * p), or 0 in a non-finite row.
    """

    start: int
    # The model that is scored.
    logits: Array
    # Dense labels, or the reference's logits.
    other: Array | None = None
    # Receives the softmax, or the value's gradient with respect to `logits`; 0 in an ignored row.
    output: Array | None = None


def least_real(math: RowMath, *dtypes: DType) -> DType:
    """Returns the narrowest dtype that meets the accuracy bounds, given those of the logits and outputs."""
    # float32 is too coarse for a logarithm, the difference of two tanh, or an extreme temperature.
    subtracts_tanh = math.softcap and Has.DIVERGENCE in schema.TARGETS[math.target]
    precise = math.from_probs or subtracts_tanh or not 1e-30 < math.temperature < 1e30
    return FLOAT64 if precise or FLOAT64 in dtypes else FLOAT32


def compares_again(math: RowMath) -> bool:
    """Whether tiled rows must be shown their tiles through `compare`, once both normalisers are known."""
    return math.target == "reference" and not schema.DIVERGENCES[math.divergence].chain


def needs_emit(columns: Iterable[str], has_output: bool) -> bool:
    """Whether tiled rows must be shown their tiles again, through `emit`."""
    # A rank counts the classes above the label's value, which is known only after all tiles.
    ranks = any(Has.RANK in schema.COLUMNS[name].gathers for name in columns)
    return has_output or ranks


def features(math: RowMath, per_row: Rows) -> Has:
    labelled, smoothed = per_row.labels is not None, bool(math.smoothing)
    return _features(math.target, math.divergence, smoothed, math.from_probs, labelled, *per_row.columns)


@cache
def _features(
    target: TargetKind, divergence: str, smoothed: bool, from_probs: bool, labelled: bool, *columns: str
) -> Has:
    has = schema.TARGETS[target] | schema.DIVERGENCES[divergence].has
    for flag, present in ((Has.SOFT, smoothed), (Has.FROM_PROBS, from_probs), (Has.LABELS, labelled)):
        has |= flag if present else schema.NOTHING
    for name in columns:
        if schema.COLUMNS[name].needs not in has:
            raise ValueError(f"rows with the target {target!r} and these inputs have no column {name!r}")
        has |= schema.COLUMNS[name].gathers
    return has


def constants(math: RowMath, per_row: Rows) -> dict[str, float]:
    """The values of `schema.CONSTANTS`."""
    # Clamp the factors, since one that became 0 or infinite could give 0 * inf = NaN.
    least, most = (1e-37, 1e37) if math.real == FLOAT32 else (1e-307, 1e307)
    return {
        "has": features(math, per_row).value,
        "classes": math.classes,
        "strided": math.strided or per_row.inner > 1,
        "log": math.log,
        "divergence": list(schema.DIVERGENCES).index(math.divergence),
        "temperature": min(max(math.temperature, least), most),
        "inverse_temperature": min(max(1 / math.temperature, least), most),
        "softcap": math.softcap and min(max(math.softcap, least), most),
        "label_share": 1 - math.smoothing,
        "smoothing_share": math.smoothing / math.classes,
        "z_loss": math.z_loss,
        "beta": math.beta,
        "one_minus_beta": 1 - math.beta,
        "gradient_scale": math.gradient_scale / math.temperature,
        "sum_tolerance": schema.SUM_TOLERANCE,
    }


def ignored_label(math: RowMath, per_row: Rows) -> int | None:
    """Returns `ignore_index` as the int64 that kernels compare, or None if no label can equal it."""
    if (label := math.ignore_index) is None or per_row.labels is None:
        return None
    bits, is_signed = 8 * per_row.labels.itemsize, per_row.labels.dtype.kind == "i"
    fits = 0 <= label + is_signed * 2 ** (bits - 1) < 2**bits
    return label - (label >= 2**63) * 2**64 if fits else None


class TiledRows(ABC):
    """Rows whose classes come in tiles.

    `reduce` each in order, `compare` each if `compares_again`, `emit` each if `needs_emit`, then `finish`.
    """

    @abstractmethod
    def reduce(self, tile: Tile) -> None:
        """Merge the tile into the rows' statistics."""

    @abstractmethod
    def compare(self, tile: Tile) -> None:
        """Add the tile's terms to the divergence. These tiles are cut as the reduced ones were."""

    @abstractmethod
    def emit(self, tile: Tile) -> None:
        """Fill `tile.output` if there is one, and count the classes that come before the label.

        These tiles may be cut otherwise than the reduced ones; that must not change an output value.
        """

    @abstractmethod
    def finish(self) -> Totals:
        """Fill the columns."""

    @abstractmethod
    def kept(self) -> dict[str, Array]:
        """Returns the state that `emit` needs, as named host arrays with a line for each row."""

    @abstractmethod
    def restore(self, kept: Mapping[str, Array]) -> None:
        """Loads `kept` in place of reducing the tiles. It may come from other bands, with more columns."""


class Backend(ABC):
    """A backend's module has `open_backend(device: int) -> Backend` and `describe() -> str`.

    Both raise XentError, with the remedy, where the backend or device is unavailable.
    """

    # The `--backend` and `--device` that reach it.
    name: str
    index: int
    # What computes, for the summary: an instruction set or a device's name.
    device: str
    # Bytes of input in a block, where the budget allows: enough to hide Python and any launch.
    block_bytes = 16 << 20

    # None where the host computes.
    memory: Memory | None = None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Allocates an array where the backend computes, for values that pass from one call to the next."""
        return np.empty(shape, dtype) if self.memory is None else self.memory.empty(shape, dtype)

    def place(self, array: Array) -> Array:
        """Copies the array to where the backend computes, unless it is there already."""
        if self.memory is None or on_device(array):
            return array
        placed = self.memory.empty(array.shape, array.dtype)
        placed[...] = array
        return placed

    @abstractmethod
    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        """A bound on the host memory that one thread's calls take, beside their arguments."""

    @abstractmethod
    def multiplier(self, factors: "Factors") -> "Multiplier":
        """Returns what computes a job's logits from hidden states and a head."""

    def apply_step(self, step: "RowStep", values: Array, live: Array, out: Array) -> None:
        """Applies a norm or activation to at least the `live` rows. `out` is where the backend computes."""
        from xentcli.backends.row_steps import apply_on_host

        apply_on_host(step, values, live, out)

    @abstractmethod
    def tiled(self, math: RowMath, per_row: Rows) -> TiledRows: ...

    def sum_by_key(self, keys: Sequence["Key"], values: Array | None) -> Array:
        """Sums the values for each combination of keys, into a host table as exact_sums.py describes.

        There are up to two keys, the last varying fastest. Values are float32 or float64.
        """
        from xentcli.backends.exact_sums import sum_by_key

        return sum_by_key(keys, values)

    def whole(self, math: RowMath, per_row: Rows, tile: Tile) -> Totals:
        """Runs all phases of `TiledRows` on a tile that has every class. Backends may fuse them."""
        state = self.tiled(math, per_row)
        state.reduce(tile)
        if compares_again(math):
            state.compare(tile)
        if needs_emit(per_row.columns, tile.output is not None):
            state.emit(tile)
        return state.finish()

    @abstractmethod
    def update(self, terms: "Terms", output: Array) -> "UpdateCounts":
        """Fill the flat `output` with the terms' sum. It may be their base, or their earlier sums."""
