"""What a backend does to turn hidden states into logits, and a gradient of logits back.

A row's results depend on that row and `Factors`, never on which rows share its band.
That is what makes outputs the same bits under any budget or thread count.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from xentcli.dtypes import Array, DType

# The first class of a tile, and the one after its last.
Span: TypeAlias = tuple[int, int]
# Returns a host buffer for a name, shape and dtype. A thread gets the same memory for the same name.
Take: TypeAlias = Callable[[str, tuple[int, ...], DType], Array]


class Factors(NamedTuple):
    """The constants of a job's products. No budget is among them, so none can change a product's shape."""

    rows: int
    features: int
    classes: int
    hidden_dtype: DType
    head_dtype: DType
    # The head is stored as `(features, classes)`.
    transposed: bool
    # The least precision of the sums: float32 or float64.
    real: DType
    # Whether the job needs gradients.
    backward: bool
    # The hidden states lie on the device.
    on_device: bool
    # Logits are `cap * tanh((h . w + bias) * scale / cap)`, and gradients go back through both. 0 is no cap.
    # An infinite logit stays so, as under --softcap.
    scale: float = 1.0
    cap: float = 0.0


class KeptTiles:
    """Tiles of one head that are loaded once for all threads of a process. A pickle holds none of them."""

    def __init__(self) -> None:
        self._tiles: dict[Span, Array] = {}
        self._loading = threading.Lock()

    def get(self, span: Span, load: Callable[[], Array]) -> Array:
        if span not in self._tiles:
            with self._loading:
                if span not in self._tiles:
                    self._tiles[span] = load()
        return self._tiles[span]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeptTiles, ()


class HeadReader(Protocol):
    """Reads tiles of a head. Each is C-contiguous, on host or device, and valid until the next call."""

    # The head is on the device, so its tiles stay valid.
    on_device: bool
    # A backend may cache here the tiles that it has uploaded.
    placed: KeptTiles

    def weights(self, span: Span) -> Array:
        """Returns the weights in their stored order: `(width, features)` or `(features, width)`."""

    def bias(self, span: Span) -> Array | None: ...


class HiddenRows(NamedTuple):
    # `(rows, features)`, on the host or the device.
    values: Array
    # The indices of the rows to multiply, ascending; there is at least one.
    live: Array


class BandProducts(ABC):
    """The products of one band. Tiles are `(rows, width)`, of the multiplier's dtype."""

    @abstractmethod
    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns a reusable array on the host or device that holds the tiles."""

    @abstractmethod
    def logits(self, span: Span, slot: str) -> Array:
        """The tile is valid until the next call with that slot. Rows that are not live hold garbage."""

    @abstractmethod
    def gradient_buffer(self, span: Span) -> Array:
        """The caller fills this with the logits' gradient before `multiply_back` or `add_head_gradient`."""

    @abstractmethod
    def multiply_back(self, span: Span) -> None:
        """Adds the span's share of the hidden states' gradient. Spans must come in order."""

    @abstractmethod
    def add_head_gradient(self, span: Span, weight: Array | None, bias: Array | None) -> None:
        """Adds the live rows' share of the gradients of the head's weight and bias.

        `weight` is `(width, features)` and `bias` is `(width,)`. Both have the multiplier's dtype, and lie
        where the backend computes. The bits depend on which rows share the band.
        """

    @abstractmethod
    def gradient(self) -> Array:
        """The hidden states' gradient, `(rows, features)`, with zeros in the rows that are not live."""


class Multiplier(ABC):
    """The products of one head in one job. All threads share it."""

    # The dtype of logits and gradients.
    dtype: DType
    # Classes in a tile. Every span starts at a multiple of it.
    width: int
    # How many classes of the head are read at a time.
    read_classes: int
    # A band's rows for `add_head_gradient`. This ignores the budget, since it decides the order of the sums.
    summed_rows: int
    # How many bands may be open, if there is a limit. A further one waits.
    bands_at_once: int | None = None

    @abstractmethod
    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        """Returns the fewest rows that make a band worth a thread, and the rows for full speed."""

    @abstractmethod
    def host_bytes(self, rows: int) -> int:
        """The host memory of a band with one slot, not counting the hidden states and head as read."""

    @abstractmethod
    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        """Returns how many more tiles a band can hold, and how many of the host's spare bytes they take."""

    @abstractmethod
    def band(
        self, hidden: HiddenRows, head: HeadReader, take: Take
    ) -> AbstractContextManager[BandProducts]: ...
