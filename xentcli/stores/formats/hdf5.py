"""HDF5 files, read through h5py."""

import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import BFLOAT16, Array, DType, is_bfloat16, is_number
from xentcli.errors import BadInputError, XentError
from xentcli.stores.boxes import Box, Shape, cells, checked_shape, extent, grown, index, overlap, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes, Inventory, grid_span
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.formats.attributes import epoch, read_packing, unpacked
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.paths import natural_order
from xentcli.stores.protocol import Container, Source, Unreadable

try:
    import h5py
except ImportError:
    raise XentError("HDF5 needs h5py; install xent's hdf5 extra, or pip install h5py") from None
with suppress(ImportError):
    import hdf5plugin  # noqa: F401  Importing it registers Blosc, zstd and other filters.

# HDF5 takes several kB for each chunk that one read selects.
MOST_CHUNKS_IN_A_READ = 256


@contextmanager
def _opened(name: str, path: str) -> Iterator[Any]:
    """Opens the file briefly: while it stays open, the caller cannot write to it."""
    try:
        with h5py.File(path, "r", rdcc_nbytes=0) as file:
            yield file
    except (OSError, RuntimeError, ValueError, TypeError, KeyError, OverflowError) as error:
        if isinstance(error, BlockingIOError) or "open for write" in str(error) or "SWMR" in str(error):
            raise XentError(
                f"{name} is being written by another program, or was never closed; wait until it is closed, "
                "or after a crash run h5clear -s on it"
            ) from None
        if isinstance(error, OSError) and error.errno:
            raise XentError(f"{name}: {os.strerror(error.errno)}; check the path and its storage") from None
        cause = str(error).partition("\n")[0]
        raise BadInputError(
            f"{name} is not HDF5, or is damaged ({cause:.200}); copy or save it again"
        ) from None


class _Described(Source):
    """A dataset's axis names, coordinates and packing, whatever its layout."""

    def describe(self, dataset: Any) -> None:
        # netCDF-4 names an axis by the dimension scale that it attaches.
        names = [
            axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else None) for axis in dataset.dims
        ]
        self.dimension_names = tuple(names) if any(names) else None
        self.key, self.epoch = dataset.name, epoch(dataset.attrs)
        self.packing = read_packing(dataset.attrs, self.dtype)

    def coordinate(self, axis: int) -> Source | None:
        with _opened(self.name, self.paths[0]) as file:
            scales = file[self.key].dims[axis].values()
            # netCDF-4 gives a dimension without a coordinate a scale that was never written.
            if not scales or scales[0].shape != (self.shape[axis],) or not scales[0].id.get_storage_size():
                return None
            name = f"{self.paths[0]}{scales[0].name}"
            if h5py.check_string_dtype(scales[0].dtype):
                return ArraySource(name, scales[0].asstr("utf-8", "replace")[...])
            return None if (scale := _member(name, scales[0])).refusal else unpacked(scale)


class _Contiguous(_Described, FlatSource):
    """An unchunked dataset, read as a flat file because h5py lets in only one thread at a time."""


class _Dataset(_Described):
    def __init__(self, name: str, path: str, dataset: Any, shape: Shape, stored: DType) -> None:
        self.name, self.paths = name, (path,)
        self.shape, self.dtype, self.chunks = shape, stored.newbyteorder("="), dataset.chunks
        self.is_written = bool(dataset.id.get_storage_size() or not dataset.size)
        self.compressed = dataset.compression is not None
        # A read holds a chunk's stored bytes and the results of two filters.
        self.overhead = 3 * prod(self.chunks or (0,)) * stored.itemsize

    @cached_property
    def _inventory(self) -> Inventory | None:
        """The stored chunks, or None if no chunk is absent."""
        # A dataset without chunks counts as one chunk, which is absent if nothing was ever written.
        if (step := self.chunks) is None:
            return None if self.is_written else Inventory(self.shape, self.shape, [])
        corners = array("q")
        with _opened(self.name, self.paths[0]) as file:
            handle = file[self.key].id
            if handle.get_num_chunks() >= prod(extent(grid_span(whole(self.shape), step))):
                return None
            handle.chunk_iter(lambda chunk: corners.extend(chunk.chunk_offset))
        return Inventory(self.shape, step, [np.asarray(corners).reshape(-1, len(step)) // step])

    def stored_chunks(self) -> Inventory | None:
        return self._inventory

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        step = self.shape
        if self.chunks:
            step = grown(self.chunks, self.shape, MOST_CHUNKS_IN_A_READ * prod(self.chunks))
        with _opened(self.name, self.paths[0]) as file:
            dataset = file[self.key]
            # HDF5 leaves absent chunks untouched in a dataset that is never to be filled.
            if self._inventory is not None:
                out[...] = dataset.fillvalue
            for cell in cells(box, step) if out.size else ():
                part = overlap(cell, box)
                dataset.read_direct(out, index(part), index(part, box))
        return [] if self._inventory is None else [self._inventory.holes(box)]


def _refusal(name: str, dataset: Any) -> str | None:
    settings = dataset.id.get_create_plist()
    if dataset.shape is None:
        return f"{name} has no shape and no values; name another dataset"
    if not is_number(dataset.dtype):
        return f"{name} has dtype {dataset.dtype}, which xent cannot compute with; convert it"
    if dataset.is_virtual or settings.get_external_count():
        # HDF5 would give the fill value for a missing file, and a change to such a file would go unseen.
        return f"{name} takes its values from other files; name those, or save a copy of it"
    for number in range(settings.get_nfilters()):
        code, _, _, title = settings.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            return (
                f"{name} needs HDF5's filter {code} ({title.decode(errors='replace')!a:.60}), which is not "
                "available here; pip install hdf5plugin, or save it with gzip"
            )
    return None


def _member(name: str, dataset: Any) -> Source:
    try:
        if refusal := _refusal(name, dataset):
            return Unreadable(name, refusal)
        shape = checked_shape(dataset.shape, name)
    except BadInputError as error:
        return Unreadable(name, str(error))
    except TypeError:
        return Unreadable(name, f"{name} has a type that NumPy lacks; convert it")
    stored = BFLOAT16 if is_bfloat16(dataset.dtype) else np.dtype(dataset.dtype.str)
    path = os.path.abspath(dataset.file.filename)
    member: _Described
    # The offset of a dataset without storage is meaningless in a file that has a user block.
    is_stored = dataset.id.get_storage_size() == prod(shape) * stored.itemsize > 0
    offset = dataset.id.get_offset() if is_stored and dataset.chunks is None else None
    if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        member = _Contiguous(name, path, offset, shape, stored)
    else:
        member = _Dataset(name, path, dataset, shape, stored)
    member.describe(dataset)
    return member


def _walk(name: str, group: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, tuple[Source, bool]]]:
    """Yields each dataset's path, source, and whether it is a scale. It follows links, but no cycles."""
    for key in sorted(group, key=lambda key: natural_order(str(key))):
        label = f"{name}/{key}"
        try:
            item = group[key]
        except (KeyError, RuntimeError):
            cause = f"{label} is a link to nothing or to itself, or is damaged; check what it points to"
            yield key, (Unreadable(label, cause), False)
            continue
        if isinstance(item, h5py.Dataset):
            yield key, (_member(label, item), item.is_scale)
        elif isinstance(item, h5py.Group) and item not in (group, *above):
            yield from ((f"{key}/{inner}", each) for inner, each in _walk(label, item, (group, *above)))


class Hdf5Group(Container):
    """A group's datasets. Dimension scales only label axes, so one is a member only if the user names it."""

    path: str

    def __init__(self, name: str, path: str, datasets: dict[str, tuple[Source, bool]]) -> None:
        super().__init__(
            name, {key: each for key, (each, is_scale) in datasets.items() if not is_scale}, path
        )
        self.datasets = datasets

    def select(self, member: str) -> Container | None:
        if member in self.datasets:
            self.members = {**self.members, member: self.datasets[member][0]}
            return super().select(member)
        prefix = f"{member}/"
        inside = {
            key.removeprefix(prefix): each for key, each in self.datasets.items() if key.startswith(prefix)
        }
        return Hdf5Group(f"{self.name}/{member}", self.path, inside) if inside else None


def open_hdf5(name: str, path: str) -> Container:
    with _opened(name, path) as file:
        return Hdf5Group(name, path, dict(_walk(name, file)))
