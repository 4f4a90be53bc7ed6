"""What an operation is given beside its options: a backend, a budget, and a place to note its tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from xentcli.backends import open_backend
from xentcli.backends.cpu import CoreMissingError
from xentcli.backends.protocol import Backend
from xentcli.dtypes import FLOATS, Array, DType, array_module, dtype_name, is_bfloat16, on_device
from xentcli.engine.plan import Budget
from xentcli.errors import BadInputError, UsageError
from xentcli.options.common import Options
from xentcli.stores.formats.arrays import ArraySink, new_array
from xentcli.stores.outputs import plan_output
from xentcli.stores.paths import absolute
from xentcli.stores.protocol import Container, Layout, Output, Sink, Source, Wanted
from xentcli.stores.publish import open_staging
from xentcli.stores.publish.staging import Staging

DEFAULT_CHUNK_BYTES = 4 << 20
NO_CORE = (
    "the compiled core was not built, so the slower numpy backend runs; install a C++ compiler and reinstall"
)


class Context:
    """Collects what a job will read and write, and its warnings. Nothing is written through it."""

    def __init__(self, options: Options, budget: Budget) -> None:
        self.options, self.budget = options, budget
        self.warnings: list[str] = []
        # Absolute, of everything that is read.
        self.input_paths: list[str] = []
        self.stagings: list[Staging] = []
        # By option: each output's path or array, as the caller gets it back.
        unused = (name for name, option in options.declared().items() if option.kind == "output")
        self.results: dict[str, Any] = dict.fromkeys(unused) | options.outputs()
        self.layout = Layout(options.chunks, options.compression, options.zarr_format, budget.memory)
        self.chunk_bytes = min(DEFAULT_CHUNK_BYTES, budget.memory // 16)
        self._arrays = [given for given in options.inputs().values() if not isinstance(given, str)]
        for name, value in (options.inputs() | options.outputs()).items():
            if on_device(value) and not type(value).__module__.startswith("cupy"):
                raise UsageError(f"{name} is on a GPU but is no CuPy array; wrap it with cupy.asarray")
        # NumPy, or CuPy if the caller's arrays are on a GPU.
        self.module = array_module(*self._arrays, *self.results.values())
        self.has_device_arrays = self.module is not np
        self.backend_name, self.backend = self._open_backend()

    def _open_backend(self) -> tuple[str, Backend]:
        name = self.options.backend
        if self.has_device_arrays and name != "cuda":
            raise UsageError("CuPy arrays need backend='cuda'")
        try:
            return name, open_backend(name, self.options.device)
        except CoreMissingError:
            if self.options.is_given("backend"):
                raise
            self.warnings.append(NO_CORE)
            return "numpy", open_backend("numpy")

    def warn(self, message: str) -> None:
        if self.options.strict:
            raise BadInputError(f"{message} (an error under --strict)")
        self.warnings.append(message)

    def reads(self, sources: Iterable[Source]) -> None:
        self.input_paths += [path for source in sources for path in source.paths]

    def output_dtype(self, default: DType) -> DType:
        return default if self.options.dtype is None else FLOATS[self.options.dtype]

    def stage(self, name: str, output: Output, in_place: bool = False) -> None:
        self.stagings.append(open_staging(absolute(name), output, in_place))

    def sinks_for(
        self, option: str, given: Any, wanted: dict[str, Wanted], origin: Container | None = None
    ) -> dict[str, Sink]:
        """A sink for each wanted tensor of one output. `given` is a path, an array to fill, or True."""
        if isinstance(given, str):
            role = self.options.command if option == "output" else option
            output = plan_output(given, role, wanted, self.layout, origin)
            self.stage(given, output, self.layout.in_place)
            return output.sinks
        if given is True:
            arrays = {key: new_array(each.shape, each.dtype, self.module) for key, each in wanted.items()}
            self.results[option] = next(iter(arrays.values())) if len(arrays) == 1 else arrays
            return {key: ArraySink(option, array) for key, array in arrays.items()}
        if len(wanted) != 1:
            raise UsageError(
                f"{option} is one array, but there are {len(wanted)} tensors to write; give a path"
            )
        ((key, tensor),) = wanted.items()
        self._check_fillable(option, given, tensor)
        self._arrays.append(given)
        return {key: ArraySink(option, given)}

    def _check_fillable(self, option: str, array: Array, wanted: Wanted) -> None:
        same_dtype = is_bfloat16(array.dtype) if is_bfloat16(wanted.dtype) else array.dtype == wanted.dtype
        if array.shape != wanted.shape or not same_dtype:
            raise UsageError(
                f"{option} must be {dtype_name(wanted.dtype)} of shape {wanted.shape}, "
                f"not {dtype_name(array.dtype)} of shape {array.shape}"
            )
        if not on_device(array) and not array.flags.writeable:
            raise UsageError(f"{option} is read-only; give a writeable array")
        for other in self._arrays:
            if on_device(other) == on_device(array) and array_module(array).shares_memory(array, other):
                raise UsageError(
                    f"{option} shares memory with an input or another output; give it its own array"
                )
