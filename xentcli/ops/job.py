"""What all jobs share: the backend, outputs, warnings and the common keys of the summary."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from xentcli.backends import open_backend
from xentcli.backends.protocol import Backend
from xentcli.dtypes import FLOATS, Array, DType, array_module, dtype_name, is_bfloat16, on_device
from xentcli.engine.job import Job, Summary
from xentcli.engine.plan import Budget
from xentcli.engine.work import Ledger, Work, Workspace
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.statistics.tally import Tally
from xentcli.options.declared import Options, options_of
from xentcli.stores.formats.arrays import ArraySink, new_array
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.outputs import check_distinct, plan_output
from xentcli.stores.paths import absolute, is_url
from xentcli.stores.protocol import Container, Layout, Output, Sink, Source, Wanted
from xentcli.stores.publish import open_staging

DEFAULT_CHUNK_BYTES = 4 << 20


class BackendWork(Work):
    def __init__(self, backend_name: str, device: int) -> None:
        # By name, because each process opens its own.
        self.backend_name, self.device = backend_name, device

    @property
    def backend(self) -> Backend:
        return open_backend(self.backend_name, self.device)

    def workspace(self) -> Workspace:
        return Workspace(self.backend.allocate, self.backend.reads_mapped)

    def partial(self, stored: Any = None) -> Tally:
        return Tally() if stored is None else Tally.from_json(stored)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def counted(count: float, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


class TensorJob(Job):
    """Building one opens and checks the inputs and plans the work, but writes nothing."""

    def __init__(self, options: Options, budget: Budget) -> None:
        self.options, self.planned_for = options, budget
        self.stagings, self.input_paths = [], []
        self.warnings: list[str] = []
        self.chosen_dtype = FLOATS.get(options.dtype)
        self.chunk_bytes = min(DEFAULT_CHUNK_BYTES, budget.memory // 16)
        self.layout = Layout(options.chunks, options.compression, options.zarr_format, budget.memory)
        declared = options_of(options.command).values()
        self.tensors = {
            option.name: value
            for option in declared
            if option.kind in ("argument", "input", "output")
            and (value := getattr(options, option.name)) is not None
        }
        self.results: dict[str, Any] = {
            o.name: self.tensors.get(o.name) for o in declared if o.kind == "output"
        }
        self.arrays = [
            v for name, v in self.tensors.items() if name not in self.results and not isinstance(v, str)
        ]
        for name, value in self.tensors.items():
            if on_device(value) and not type(value).__module__.startswith("cupy"):
                raise UsageError(f"{name} is on a GPU but is no CuPy array; wrap it with cupy.asarray")
        self.module = array_module(*self.tensors.values())
        self._open_backend()
        self.build()
        if options.scheduler and not all(isinstance(result, str | None) for result in self.results.values()):
            raise UsageError("with a scheduler every output must be a path, since the workers write it")
        written = sum(sink.nbytes for staging in self.stagings for sink in staging.output.sinks.values())
        paths = (*self.input_paths, *(staging.path for staging in self.stagings))
        self.work.waits = written >= LEAST_DIRECT_TENSOR or any(map(is_url, paths))
        self.input_paths = list(dict.fromkeys(self.input_paths))
        replaced = [(staging.path, staging.output.name) for staging in self.stagings if not staging.in_place]
        check_distinct(replaced, self.input_paths)
        self.identity = None
        if all(isinstance(value, str) for value in self.tensors.values()):
            known = vars(options) | {name: absolute(value) for name, value in self.tensors.items()}
            known["backend"] = self.backend_name
            self.identity = {"command": options.command}
            self.identity |= {
                option.spelling: known[option.name] for option in declared if option.shapes_result
            }

    @abstractmethod
    def build(self) -> None:
        """Set `work`, by way of `reads`, `sinks_for` and `warn`."""

    @abstractmethod
    def facts(self, ledger: Ledger) -> Summary:
        """This command's keys; also raises its warnings."""

    def _open_backend(self) -> None:
        from xentcli.backends.cpu import CoreMissingError

        self.backend_name = self.options.backend or "cpu"
        if self.module is not np and self.backend_name != "cuda":
            raise UsageError("CuPy arrays need backend='cuda'")
        try:
            self.backend = open_backend(self.backend_name, self.options.device)
        except CoreMissingError:
            if self.options.backend:
                raise
            self.backend_name, self.backend = "numpy", open_backend("numpy")
            self.warnings.append(
                "the compiled core was not built, so the slower numpy backend runs; "
                "install a C++ compiler and reinstall"
            )

    def warn(self, message: str) -> None:
        if self.options.strict:
            raise BadInputError(f"{message} (an error under --strict)")
        self.warnings.append(message)

    def reads(self, sources: Iterable[Source]) -> None:
        self.input_paths += [path for source in sources for path in source.paths]

    def stage(self, name: str, output: Output, in_place: bool = False) -> None:
        self.stagings.append(open_staging(absolute(name), output, in_place))

    def sinks_for(
        self, option: str, given: Any, wanted: dict[str, Wanted], origin: Container | None = None
    ) -> dict[str, Sink]:
        """`given` is a path, an array to fill, or True."""
        if isinstance(given, str):
            role = self.options.command if option == "output" else option
            output = plan_output(given, role, wanted, self.layout, origin)
            self.stage(given, output, self.layout.in_place)
            return output.sinks
        if given is True:
            arrays = {
                key: new_array(tensor.shape, tensor.dtype, self.module) for key, tensor in wanted.items()
            }
            self.results[option] = next(iter(arrays.values())) if len(arrays) == 1 else arrays
            return {key: ArraySink(option, array) for key, array in arrays.items()}
        if len(wanted) != 1:
            raise UsageError(
                f"{option} is one array, but there are {len(wanted)} tensors to write; give a path"
            )
        ((key, tensor),) = wanted.items()
        self._check_fillable(option, given, tensor)
        self.arrays.append(given)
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
        for other in self.arrays:
            if on_device(other) == on_device(array) and array_module(array).shares_memory(array, other):
                raise UsageError(
                    f"{option} shares memory with an input or another output; give it its own array"
                )

    def output_dtype(self, default: DType) -> DType:
        return default if self.chosen_dtype is None else self.chosen_dtype

    def _common(self, counts: dict[str, int], resumed: int) -> Summary:
        return {
            "command": self.options.command,
            "backend": self.backend_name,
            "device": self.backend.device,
            "seconds": 0.0,
            "bytes_read": counts.get("bytes_read", 0),
            "bytes_written": counts.get("bytes_written", 0),
            "blocks": self.work.blocks,
            "blocks_resumed": resumed,
            "missing_chunks": sum(count for key, count in counts.items() if key.startswith("missing")),
            "outputs": {option: value for option, value in self.results.items() if isinstance(value, str)},
            "warnings": self.warnings,
        }

    def summarise(self, ledger: Ledger, resumed: int) -> Summary:
        facts = self.facts(ledger)
        if overflowed := ledger.partial.totals.overflowed:
            self.warn(
                f"{counted(overflowed, 'finite value')} overflowed the output's dtype; use a wider --dtype"
            )
        return self._common(ledger.counts, resumed) | facts

    def describe_plan(self) -> Summary:
        for staging in self.stagings:
            staging.check(self.options.overwrite)
        work = self.work
        workers = max(1, min(work.blocks, self.planned_for.workers(work.block_memory, work.waits)))
        threads = min(workers, self.planned_for.threads)
        written = [
            {"name": sink.name, "shape": sink.shape, "dtype": dtype_name(sink.dtype), "chunks": sink.chunks}
            for staging in self.stagings
            for sink in staging.output.sinks.values()
        ]
        plan = {"threads": threads, "memory": workers * work.block_memory, "input_bytes": work.input_bytes}
        return self._common({}, 0) | {"plan": plan | {"tensors": written}}
