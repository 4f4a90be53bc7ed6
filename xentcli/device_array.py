"""An array in a device's memory: a small part of NumPy's interface.

Views, copies and simple arithmetic stay on the device. The rest of NumPy gets a copy on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class Memory(Protocol):
    """The memory of one device. Calls return when their work is done."""

    # The `--backend` and `--device` that reach it.
    backend: str
    index: int

    def queued(self) -> AbstractContextManager[None]:
        """Within this, the thread's calls are queued in order, and wait only when the host needs a result.

        So no other thread may use their results until it ends.
        """

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray: ...

    def assign(self, target: DeviceArray, source: DeviceArray | NDArray[Any]) -> None:
        """Copy values into an array of the same shape, converting them to its dtype."""

    def fetch(self, source: DeviceArray) -> NDArray[Any]:
        """Copies the array to the host."""

    def apply(self, function: np.ufunc, operands: Sequence[Any]) -> DeviceArray | None:
        """Returns None if the device does not have the function for these operands."""


class Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool


@lru_cache(maxsize=1024)
def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The strides of a C-contiguous array, in bytes."""
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(
        self,
        memory: Memory,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        owner: object,
        strides: tuple[int, ...] | None = None,
        stream: int | None = None,
        writeable: bool = True,
    ) -> None:
        """`owner` keeps the memory alive. Work already queued on `stream` runs before any use of it."""
        self.memory, self.address, self.owner, self.stream = memory, address, owner, stream
        self.shape, self.dtype, self.size, self.itemsize = shape, dtype, prod(shape), dtype.itemsize
        packed = packed_strides(shape, self.itemsize)
        self.strides = packed if strides is None else strides
        contiguous = (
            self.strides == packed
            or not self.size
            or all(a == b for a, b, length in zip(self.strides, packed, shape, strict=True) if length > 1)
        )
        self.flags = Flags(contiguous, writeable)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"<{self.dtype} array of shape {self.shape} on {self.memory.backend} device {self.memory.index}>"
        )

    def __bool__(self) -> bool:
        return bool(self.memory.fetch(self))

    def _viewed(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None, offset: int = 0
    ) -> DeviceArray:
        address, writeable = self.address + offset, self.flags.writeable
        return DeviceArray(self.memory, address, shape, dtype, self.owner, strides, self.stream, writeable)

    def __getitem__(self, key: Any) -> DeviceArray:
        """Takes slices and integers for the first axes, and perhaps `...` after them."""
        keys = key if type(key) is tuple else (key,)
        keys = keys[:-1] if keys and keys[-1] is Ellipsis else keys
        shape, strides, offset = [], [], 0
        for axis, part in enumerate(keys):
            chosen, stride = range(self.shape[axis])[part], self.strides[axis]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
                offset += stride * chosen.start
            else:
                offset += stride * chosen
        rest = slice(len(keys), None)
        return self._viewed((*shape, *self.shape[rest]), self.dtype, (*strides, *self.strides[rest]), offset)

    def __setitem__(self, key: Any, values: DeviceArray | NDArray[Any]) -> None:
        self.memory.assign(self[key], values)

    def reshape(self, *lengths: Any) -> DeviceArray:
        """As in NumPy, an array that is not contiguous is copied."""
        shape = tuple(lengths[0]) if lengths and isinstance(lengths[0], tuple | list) else lengths
        if -1 in shape:
            shape = tuple([self.size // -prod(shape) if length == -1 else length for length in shape])
        if shape == self.shape and self.flags.c_contiguous:
            return self
        if prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} into {shape}")
        return (self if self.flags.c_contiguous else self.copy())._viewed(shape, self.dtype, None)

    def view(self, dtype: DTypeLike) -> DeviceArray:
        new = np.dtype(dtype)
        if new.itemsize == self.itemsize:
            return self._viewed(self.shape, new, self.strides)
        if not self.flags.c_contiguous or self.shape[-1] * self.itemsize % new.itemsize:
            raise ValueError(f"cannot view {self} as {new}")
        return self._viewed((*self.shape[:-1], self.shape[-1] * self.itemsize // new.itemsize), new, None)

    def broadcast_to(self, shape: tuple[int, ...]) -> DeviceArray:
        """Repeats axes of length 1. It cannot add axes."""
        steps = zip(self.strides, self.shape, shape, strict=True)
        return self._viewed(
            shape, self.dtype, tuple(step if have == wanted else 0 for step, have, wanted in steps)
        )

    def astype(self, dtype: DTypeLike, order: str = "C", copy: bool = True) -> DeviceArray:
        """A copy is always in C order."""
        if not copy and self.dtype == dtype:
            return self
        converted = self.memory.empty(self.shape, np.dtype(dtype))
        self.memory.assign(converted, self)
        return converted

    def copy(self) -> DeviceArray:
        return self.astype(self.dtype)

    def all(self) -> bool:
        return bool(self.memory.fetch(self).all())

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        plain = method == "__call__" and not options
        if plain and (result := self.memory.apply(function, operands)) is not None:
            return result
        if any(isinstance(target, DeviceArray) for target in options.get("out", ())) or method == "at":
            return NotImplemented
        on_host = [np.asarray(each) if isinstance(each, DeviceArray) else each for each in operands]
        return getattr(function, method)(*on_host, **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        values = self.memory.fetch(self)
        return values if dtype is None else values.astype(dtype, copy=False)

    def __reduce__(self) -> Any:
        """An address means nothing to another process, so a pickle holds the values."""
        return self.memory.fetch(self).__reduce__()


def on_device(array: object) -> bool:
    return isinstance(array, DeviceArray)


def to_host(array: Any) -> Any:
    return array.memory.fetch(array) if on_device(array) else array
