"""What a format provides: sources to read, and outputs that hand out sinks to write.

Sources and sinks are plain picklable values that hold no open file, and any thread may use them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from xentcli.dtypes import BYTE, Array, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, extent
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes, Inventory
from xentcli.stores.paths import ZARR_MARKERS

if TYPE_CHECKING:
    from xentcli.stores.formats.zarr.metadata import ArrayMetadata


class TensorInfo:
    """What planning needs to know of a source or a sink."""

    # The name as the user wrote it.
    name: str
    shape: Shape
    # The dtype has native byte order.
    dtype: DType
    # What is decoded or written as one piece; None if any box will do.
    chunks: Shape | None = None
    fortran = False
    # A flat file, which is slow to reach in short segments.
    flat = False
    # On an object store: all the chunks of a box are in flight at once.
    remote = False
    # An array in a GPU's memory.
    on_device = False
    # The extra memory, in bytes, that a read or write takes.
    overhead = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def view(self, box: Box) -> Array | None:
        """The box as a C-contiguous array, if that takes no copy."""
        return None


class Packing(NamedTuple):
    """How stored numbers stand for values, by the CF conventions: `stored * scale + offset`."""

    scale: float
    offset: float
    # The stored numbers that stand for no value.
    missing: tuple[float, ...]
    # Signed integers hold the bits of unsigned ones.
    unsigned: bool
    # The dtype of the values.
    dtype: DType

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def __str__(self) -> str:
        if self.is_scaled:
            return "is packed by scale_factor or add_offset"
        return (
            f"marks missing values by a _FillValue of {self.missing[0]}" if self.missing else "is _Unsigned"
        )


class Source(TensorInfo, ABC):
    # The absolute paths or URLs that hold the data; none for an array in memory.
    paths: tuple[str, ...] = ()
    zarr: "ArrayMetadata | None" = None
    # Each read decodes again, so what is needed twice is worth keeping.
    compressed = False
    # The name of a stored type that xent can copy but not compute with.
    opaque: str | None = None
    # Why it cannot be read. The error is raised only on use, so that other members stay readable.
    refusal: str | None = None
    # A name or None for each axis; or None if the format names no axes.
    dimension_names: tuple[str | None, ...] | None = None
    # For times: what they count from, as in "days since 2020-01-01".
    epoch: str | None = None
    # `read` ignores this and gives the stored numbers. `attributes.unpacked` applies it.
    packing: Packing | None = None

    def coordinate(self, axis: int) -> "Source | None":
        """The array that labels the places along an axis, as xarray's coordinates do."""
        return None

    @property
    def doubts(self) -> tuple[str, ...]:
        """Messages about signs that the values would be misread. Finding them may take a read."""
        if self.packing is None:
            return ()
        return (f"{self.name} {self.packing}, so its numbers are not its values; save it unpacked",)

    @abstractmethod
    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        """Fill the C-contiguous `out`. Returns the absent chunks that the box touches."""

    def stored_chunks(self) -> Inventory | None:
        """Which chunks exist; None if none can be absent."""
        return None


class Unreadable(Source):
    """A member of which nothing is known but why it cannot be read."""

    def __init__(self, name: str, refusal: str) -> None:
        self.name, self.refusal = name, refusal
        self.shape, self.dtype, self.opaque = (), BYTE, "unreadable"

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        raise BadInputError(self.refusal)


class Sink(TensorInfo, ABC):
    # The value that unwritten parts read as.
    blank = 0.0

    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        """Returns memory to fill with the box, placed so that writing it is fastest."""
        return buffers.take(slot, extent(box), self.dtype, offset=0)

    def clear(self) -> None:
        """Make all that is never written read as 0, as it does in a new file."""

    @abstractmethod
    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        """Write C-contiguous data, which covers whole chunks. Doing so twice is harmless."""


class Container:
    """Named tensors. A lone array is the member with the empty name."""

    # The member that the user named, if any.
    selected: str | None = None
    # What a safetensors header holds beside its tensors.
    metadata: Any = None

    def __init__(self, name: str, members: Mapping[str, Source], path: str | None = None) -> None:
        """`path` is absolute or a URL, and None for an array in memory."""
        self.name, self.members, self.path = name, members, path

    @property
    def chosen(self) -> Mapping[str, Source]:
        return self.members if self.selected is None else {self.selected: self.members[self.selected]}

    def sole(self) -> Source | None:
        """The member to use where a single tensor is needed, or None if that is ambiguous."""
        return next(iter(chosen.values())) if len(chosen := self.chosen) == 1 else None

    def select(self, member: str) -> "Container | None":
        """What `container/member` names, if anything."""
        if member not in self.members:
            return None
        self.selected = member
        return self

    def unread_weights(self) -> Iterable[str]:
        """Lists the files and folders inside that seem to hold weights, but are not read as members."""
        return ()

    def depends_on(self, unread: str) -> bool:
        """Whether the model needs one of the `unread_weights`, which may otherwise be a mere duplicate."""
        return False


class Wanted(NamedTuple):
    """A tensor to be written."""

    shape: Shape
    dtype: DType
    # The input whose layout it follows, and which of that input's axes it has.
    like: Source
    axes: tuple[int, ...]
    # A Zarr output gets these chunks if neither the user nor `like` gives any.
    default_chunks: Shape
    # It holds new values of `like`, not another quantity.
    same_quantity: bool = False
    # It is `like` unchanged, so an output may copy the stored bytes and hand out no sink for it.
    kept: bool = False
    # If False, it takes `default_chunks` even where `like` has chunks.
    follows_chunks: bool = True
    # Its values are class indices.
    holds_classes: bool = False
    # The axis, if any, along which it has a top k where `like` has classes.
    ranked_axis: int | None = None
    # If given, this says whether a box can hold anything but `blank`. Only such chunks need be written.
    occupied: Callable[[Box], bool] | None = None
    blank: float = 0.0


class Layout(NamedTuple):
    """What the user asked of Zarr outputs."""

    chunks: Shape | None
    compression: str | None
    zarr_format: int | None
    memory: int
    in_place: bool = False
    # The tensors may differ in rank, so `chunks` applies only to those of its own rank.
    mixed_ranks: bool = False
    # Each output is an OME-Zarr image.
    ome: bool = False
    # The input container's `unread_weights` that the output does not copy.
    left_out: frozenset[str] = frozenset()

    def carries(self, path: str) -> bool:
        """Whether the output gets a copy of this file or folder of the input container."""
        parts = path.split("/")
        # Hidden files hold histories, caches and secrets.
        is_hidden = any(part.startswith(".") and part not in (*ZARR_MARKERS, ".zattrs") for part in parts)
        is_left_out = any("/".join(parts[: depth + 1]) in self.left_out for depth in range(len(parts)))
        return self.in_place or not (is_hidden or is_left_out)


class OutputSpec(NamedTuple):
    """All that a format is told of an output."""

    # The name is as the user wrote it, and the path is absolute or a URL.
    name: str
    path: str
    # What a lone tensor is called, where the format needs a name for it.
    role: str
    wanted: dict[str, Wanted]
    layout: Layout
    # The container whose members are written anew, if any.
    origin: Container | None = None

    @property
    def whole_origin(self) -> Container | None:
        return self.origin if self.origin is not None and self.origin.selected is None else None


class Place:
    """Where an output is being written. It is known only once staging begins, after planning."""

    root = ""
    # Identifies the attempt on an object store, where every attempt has the same root.
    attempt: str | None = None


class Output(ABC):
    """One file or folder in some format."""

    is_folder = False
    # The version of its format, which only Zarr has.
    format = 0
    # Messages about signs that writing it is a mistake.
    doubts: tuple[str, ...] = ()

    def __init__(self, name: str) -> None:
        self.name = name
        self.place = Place()
        self.sinks: dict[str, Sink] = {}

    @abstractmethod
    def create(self) -> None:
        """Make what the sinks write into, at `place.root`."""

    def seal(self) -> None:  # noqa: B027
        """Write what must come after the data."""

    def obstacle(self, path: str) -> str | None:
        """Why what is at `path` may not be overwritten by this output."""
        return None

    def update_parents(self, present: bool = True) -> None:  # noqa: B027
        """Updates the metadata of the groups above, after a write or a removal. It may run twice."""
