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
# Host memory of a shape and dtype, which a thread finds again under the same name.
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
    # Gradients will be multiplied back.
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
    """What it gives is C-contiguous, on the host or the device, and good until its next call."""

    # The head lies on the device, so its tiles last.
    on_device: bool
    # For a backend to keep tiles that it has placed on its device.
    placed: KeptTiles

    def weights(self, span: Span) -> Array:
        """As stored: `(width, features)`, or `(features, width)`."""

    def bias(self, span: Span) -> Array | None: ...


class HiddenRows(NamedTuple):
    # `(rows, features)`, on the host or the device.
    values: Array
    # The numbers of the rows to multiply, ascending; there is at least one.
    live: Array


class BandProducts(ABC):
    """The products of one band. Tiles are `(rows, width)`, of the multiplier's dtype."""

    @abstractmethod
    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """Memory where the tiles lie."""

    @abstractmethod
    def logits(self, span: Span, slot: str) -> Array:
        """Good until the next call with that slot. Rows that are not multiplied hold nothing of use."""

    @abstractmethod
    def gradient_buffer(self, span: Span) -> Array:
        """To be filled with the gradient of these logits, before either of the next two."""

    @abstractmethod
    def multiply_back(self, span: Span) -> None:
        """Take the buffer back through the cap, the scale and the head, and add it. Spans come in order."""

    @abstractmethod
    def add_head_gradient(self, span: Span, weight: Array | None, bias: Array | None) -> None:
        """Take the buffer back through the cap and the scale, and add its sums over the live rows.

        `weight` is `(width, features)` and `bias` is `(width,)`. Both have the multiplier's dtype, and lie
        where the backend computes. The bits depend on which rows share the band.
        """

    @abstractmethod
    def gradient(self) -> Array:
        """`(rows, features)`, with zeros in the rows that were not multiplied."""


class Multiplier(ABC):
    """The products of one head in one job. All threads share it."""

    # Of logits and gradients.
    dtype: DType
    # Classes in a tile. Every span starts at a multiple of it.
    width: int
    # Classes of the head that it reads at a time.
    read_classes: int
    # The rows of a band at which `add_head_gradient` is quick. It is a constant, since it fixes the bits.
    summed_rows: int
    # How many bands may be open, if there is a limit. A further one waits.
    bands_at_once: int | None = None

    @abstractmethod
    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        """The rows of a band below which fewer threads do better, and those for full speed."""

    @abstractmethod
    def host_bytes(self, rows: int) -> int:
        """What a band of that many rows takes with one slot, beside the factors as they are read."""

    @abstractmethod
    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        """How many more slots there is room for, and how much of the host's spare memory they take."""

    @abstractmethod
    def band(
        self, hidden: HiddenRows, head: HeadReader, take: Take
    ) -> AbstractContextManager[BandProducts]: ...
