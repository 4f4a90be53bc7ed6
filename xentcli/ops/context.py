"""What an operation is given beside its options: a backend, a budget, and a place to note its tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from xentcli.backends import open_backend
from xentcli.backends.cpu import CoreMissingError
from xentcli.device_array import Memory, on_device
from xentcli.dtypes import FLOATS, Array, DType, dtype_name, is_bfloat16
from xentcli.engine.job import Passes, Summary
from xentcli.engine.plan import Budget
from xentcli.engine.work import Pass, Workspace
from xentcli.errors import BadInputError, UsageError, doubt_error
from xentcli.ops.arrays import as_array, is_writeable, new_array, overlaps
from xentcli.options.common import Options
from xentcli.options.values import Tensors
from xentcli.printable import printable
from xentcli.stores.boxes import Box
from xentcli.stores.formats.arrays import ArraySink
from xentcli.stores.outputs import plan_output
from xentcli.stores.paths import absolute
from xentcli.stores.protocol import Container, Layout, Output, Sink, Source, Wanted
from xentcli.stores.publish import open_staging
from xentcli.stores.publish.staging import Staging

# What an operation's `plan` returns: its main pass, and a generator of all its passes.
Plan: TypeAlias = tuple[Pass, Passes[Summary]]
NO_CORE = (
    "the compiled core was not built, so the slower numpy backend runs; install a C++ compiler and reinstall"
)


class Context:
    """Collects what a job will read and write, and its warnings. Nothing is written through it."""

    def __init__(self, options: Options, budget: Budget, chunk_bytes: int) -> None:
        """`chunk_bytes` is the size of the chunks that xent chooses for a Zarr output."""
        self.given, self.budget, self.chunk_bytes = options, budget, chunk_bytes
        self.warnings: list[str] = []
        # The workspace for reads and writes outside the blocks.
        self.space = Workspace()
        # The absolute paths of everything that is read, possibly with repeats.
        self.input_paths: list[str] = []
        # Maps each option to the name of the tensor that serves as a head, or as a head's bias.
        self.heads: dict[str, str] = {}
        # Maps each head's option to the names of its steps.
        self.head_steps: dict[str, list[str]] = {}
        self.stagings: list[Staging] = []
        # Maps each output's option to the path or array that the caller gets back.
        unused = (name for name, option in options.declared().items() if option.kind == "output")
        self.results: dict[str, Any] = dict.fromkeys(unused) | options.outputs()
        self.layout = Layout(options.chunks, options.compression, options.zarr_format, budget.memory)
        self._input_arrays: list[Array] = []
        # The given options, with each input that is not a path turned into a NumPy array or a DeviceArray.
        self.options = options.replace(
            **{name: self._input(given, name) for name, given in options.of_kind("argument", "input")}
        )
        self._to_fill = {
            name: as_array(given, name)
            for name, given in self.results.items()
            if not isinstance(given, str | bool | None)
        }
        arrays = (*self._input_arrays, *self._to_fill.values())
        # New output arrays go on the same device as this one.
        self._device_array = next((array for array in arrays if on_device(array)), None)
        self.has_device_arrays = self._device_array is not None
        if self._device_array is not None:
            self.options = _where_arrays_are(
                self.options, [each.memory for each in arrays if on_device(each)]
            )
        try:
            self.backend = open_backend(self.options.backend, self.options.device)
        except CoreMissingError:
            if options.is_given("backend"):
                raise
            # Not through `warn`: this is no fault of the input, so --strict lets it pass.
            self.warnings.append(NO_CORE)
            self.backend = open_backend("numpy", 0)

    def heading(self) -> Summary:
        """The keys of the summary that planning settles."""
        return {
            "command": self.options.command,
            "backend": self.backend.name,
            "device": self.backend.device,
            **({"heads": self.heads, "head_steps": self.head_steps} if self.heads else {}),
            "outputs": {name: place for name, place in self.results.items() if isinstance(place, str)},
            "warnings": self.warnings,
        }

    def _input(self, given: Any, keyword: str) -> Any:
        if isinstance(given, Tensors):
            return Tensors(self._input(each, f"{keyword}[{i}]") for i, each in enumerate(given))
        if not isinstance(given, str):
            self._input_arrays.append(given := as_array(given, keyword))
        return given

    def doubt(self, message: str) -> None:
        """Refuses inputs that look like a mistake, unless --as-given vouches for them."""
        if not self.options.as_given:
            raise doubt_error(message)

    def warn(self, message: str) -> None:
        """Warns of something surprising in a correct result. Under --strict it raises instead."""
        if self.options.strict:
            raise BadInputError(f"{message} (an error under --strict)")
        if (warning := printable(message)) not in self.warnings:
            self.warnings.append(warning)

    def reads(self, sources: Iterable[Source], copied: Iterable[Source] = ()) -> None:
        """Registers inputs. Doubts are raised for `sources`, but not for those that are only `copied`."""
        sources = list(sources)
        for message in [message for source in sources for message in source.doubts]:
            self.doubt(message)
        self.input_paths += [path for source in (*sources, *copied) for path in source.paths]

    def read_now(self, source: Source, box: Box, role: str) -> Array:
        """Reads a small input during planning."""
        return self.space.read(source, box, role, box)

    def output_dtype(self, default: DType) -> DType:
        return FLOATS.get(self.options.dtype or "", default)

    def stage(self, name: str, output: Output, in_place: bool = False) -> None:
        for message in output.doubts:
            self.doubt(message)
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
            arrays = {
                key: new_array(each.shape, each.dtype, self._device_array) for key, each in wanted.items()
            }
            self.results[option] = next(iter(arrays.values())) if len(arrays) == 1 else arrays
            return {key: ArraySink(option, as_array(array)) for key, array in arrays.items()}
        if len(wanted) != 1:
            raise UsageError(
                f"{option} is one array, but there are {len(wanted)} tensors to write; give a path"
            )
        ((key, tensor),) = wanted.items()
        self._check_fillable(option, array := self._to_fill[option], tensor)
        return {key: ArraySink(option, array)}

    def _check_fillable(self, option: str, array: Array, wanted: Wanted) -> None:
        same_dtype = is_bfloat16(array.dtype) if is_bfloat16(wanted.dtype) else array.dtype == wanted.dtype
        if array.shape != wanted.shape or not same_dtype:
            raise UsageError(
                f"{option} must be {dtype_name(wanted.dtype)} of shape {wanted.shape}, "
                f"not {dtype_name(array.dtype)} of shape {array.shape}"
            )
        if not is_writeable(array):
            raise UsageError(f"{option} is read-only; give a writeable array")
        others = (*self._input_arrays, *(each for name, each in self._to_fill.items() if name != option))
        if any(overlaps(array, other) for other in others):
            raise UsageError(f"{option} shares memory with an input or another output; give it its own array")


def _where_arrays_are(options: Options, memories: Sequence[Memory]) -> Options:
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
