"""The types of what callers pass as tensors. Importing this does not load NumPy."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias


class SupportsDLPack(Protocol):
    """A NumPy, CuPy, PyTorch or JAX array."""

    def __dlpack_device__(self) -> Any: ...


class SupportsArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Path: TypeAlias = str | os.PathLike[str]
InMemory: TypeAlias = SupportsDLPack | SupportsArrayInterface | SupportsCudaArrayInterface
# An input: a file, a pattern of files, an array, or nested lists of numbers.
Tensor: TypeAlias = Path | InMemory | Sequence[Any]
# An output: a file, an array to fill, or True for a new array.
Destination: TypeAlias = Path | InMemory | Literal[True]
