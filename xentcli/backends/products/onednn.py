"""bfloat16 products through oneDNN's C interface, on processors with AMX.

Each product of two bfloat16 values is exact in float32, and the sums are float32. The instructions
take subnormal inputs for 0.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import metadata

from xentcli.dtypes import Array
from xentcli.errors import XentError

# This build needs only the system's OpenMP, whose threads can be limited for each caller.
DISTRIBUTION, LIBRARY = "onednn-cpu-gomp", "libdnnl.so.3"
# Constants of dnnl_types.h and dnnl_common_types.h.
CPU_ENGINE, IN_ORDER, MAX_RANK = 1, 1, 12
TYPE_BY_ITEMSIZE = {2: 2, 4: 3}
SOURCE, WEIGHTS, DESTINATION = 1, 33, 17


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class OneDnn:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._engine = library, c_void_p()
        self._call("engine_create", byref(self._engine), CPU_ENGINE, c_size_t(0))

    def multiply(self, left: Array, right: Array, out: Array) -> None:
        """`out = left @ right`, of bfloat16 into float32, on the calling thread alone."""
        threads = self._library.omp_get_max_threads()
        # A primitive must run on the thread that made it. oneDNN caches its code, so making one is cheap.
        with ExitStack() as made:
            self._library.omp_set_num_threads(1)
            made.callback(self._library.omp_set_num_threads, threads)
            layouts = [self._layout(made, array) for array in (left, right, out)]
            plan = self._make(
                made, "primitive_desc", "matmul_primitive_desc_create",
                self._engine, layouts[0], layouts[1], None, layouts[2], None,
            )  # fmt: skip
            primitive = self._make(made, "primitive", "primitive_create", plan)
            stream = self._make(made, "stream", "stream_create", self._engine, IN_ORDER)
            memories = [
                self._make(made, "memory", "memory_create", layout, self._engine, c_void_p(array.ctypes.data))
                for layout, array in zip(layouts, (left, right, out), strict=True)
            ]
            arguments = map(_Argument, (SOURCE, WEIGHTS, DESTINATION), memories)
            self._call("primitive_execute", primitive, stream, 3, (_Argument * 3)(*arguments))
            self._call("stream_wait", stream)

    def _layout(self, made: ExitStack, array: Array) -> c_void_p:
        sizes, steps = (c_int64 * MAX_RANK)(*array.shape), [step // array.itemsize for step in array.strides]
        return self._make(
            made, "memory_desc", "memory_desc_create_with_strides",
            2, sizes, TYPE_BY_ITEMSIZE[array.itemsize], (c_int64 * MAX_RANK)(*steps),
        )  # fmt: skip

    def _make(self, made: ExitStack, kind: str, function: str, *arguments: object) -> c_void_p:
        """Creates a handle, which is destroyed when `made` closes."""
        handle = c_void_p()
        self._call(function, byref(handle), *arguments)
        made.callback(self._call, f"{kind}_destroy", handle)
        return handle

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"dnnl_{function}")(*arguments):
            raise XentError(
                f"oneDNN failed in {function} with status {status}; uninstall {DISTRIBUTION} to do without it"
            )


@cache
def open_onednn() -> OneDnn | None:
    """Returns None unless oneDNN is installed and loads."""
    try:
        files = [file for file in metadata.files(DISTRIBUTION) or [] if file.name.startswith(LIBRARY)]
        # Load the name with the full version, since other builds of oneDNN install the short one too.
        library = ctypes.CDLL(str(max(files, key=lambda file: file.name).locate()))
    except (metadata.PackageNotFoundError, ValueError, OSError):
        return None
    return OneDnn(library)
