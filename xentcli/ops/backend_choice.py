"""Which backend and device a job runs on."""

from collections.abc import Callable, Sequence

from xentcli.backends import open_backend
from xentcli.backends.cpu import CoreMissingError
from xentcli.backends.protocol import Backend
from xentcli.device_array import Memory
from xentcli.errors import UsageError
from xentcli.options.common import Options

NO_CORE = (
    "the compiled core was not built, so the slower numpy backend runs; install a C++ compiler and reinstall"
)


def where_arrays_are(options: Options, memories: Sequence[Memory]) -> Options:
    """The options with the backend and device of those memories, which hold the job's arrays."""
    places = sorted({(memory.backend, memory.index) for memory in memories})
    backend, device = places[0]
    if len(places) > 1:
        numbers = " and ".join(str(index) for _, index in places)
        raise UsageError(f"the arrays are on GPUs {numbers}; move them to one")
    if options.is_given("backend") and options.backend != backend:
        raise UsageError(
            f"arrays on a GPU need --backend {backend}, which is their default; or copy them to the host"
        )
    if options.is_given("device") and options.device != device:
        raise UsageError(f"the arrays are on GPU {device}, not {options.device}; drop --device, or move them")
    return options.replace(backend=backend, device=device)


def open_or_fall_back(options: Options, warn: Callable[[str], None]) -> tuple[str, Backend]:
    """The backend with its name. Only the default gives way to another."""
    try:
        return options.backend, open_backend(options.backend, options.device)
    except CoreMissingError:
        if options.is_given("backend"):
            raise
        warn(NO_CORE)
        return "numpy", open_backend("numpy")
