"""Rates of a device backend beside what bounds them: a plain copy, PyTorch, and the bus."""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import xentcli
from xentcli.backends import open_backend
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile
from xentcli.dtypes import BYTE, FLOAT32, FLOATS, Array, DType, narrow

REPEATS = 5
# Distinct random values, repeated to fill the logits.
SAMPLE = 1 << 22
COPY_TARGET, COPY_TARGET_WIDTH, TRANSFER_TARGET = 0.9, 4096, 0.8
FILE_WIDTH = 50_257
# Each job, and how many tensors of the logits' size it must move.
JOBS = {"softmax": 2, "loss": 1, "loss + gradient": 2}


class Memory:
    """Where the arrays lie: on the GPU for cuda; on the host for sycl, whose rates so include copies."""

    def __init__(self, backend: str) -> None:
        self.on_gpu = backend == "cuda"
        self.module: Any = np
        self.default_bytes = 32 << 20
        if self.on_gpu:
            import cupy

            self.module = cupy
            # Large, so that launches do not count; PyTorch's temporaries must fit too.
            self.default_bytes = min(4 << 30, cupy.cuda.runtime.memGetInfo()[0] // 20)

    def seconds(self, action: Callable[[], object]) -> float:
        """The best of several runs, after one that builds kernels."""
        times = []
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            action()
            if self.on_gpu:
                self.module.cuda.runtime.deviceSynchronize()
            times.append(time.perf_counter() - start)
        return min(times[1:])

    def copy(self, target: Array, source: Array) -> None:
        if self.on_gpu:
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            np.copyto(target, source)

    def typed(self, raw: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
        return self.module.ndarray(shape, dtype, raw.data)


def random_bytes(module: Any, dtype: DType, count: int) -> Array:
    sample = narrow(3 * np.random.default_rng(0).standard_normal(SAMPLE, FLOAT32), dtype)
    return module.tile(module.asarray(sample.view(BYTE)), -(-count // SAMPLE))[: count * dtype.itemsize]


def usable_torch(memory: Memory) -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() or not memory.on_gpu else None


def torch_seconds(torch: Any, memory: Memory, job: str, raw: Array, dtype: str, labels: Array) -> list[float]:
    """Eager, then compiled."""

    def loss_and_gradient(x: Any, y: Any) -> Any:
        log_p = torch.log_softmax(x, -1, dtype=torch.float32)
        at_label = torch.arange(x.shape[1], device=x.device) == y[:, None]
        return -log_p.gather(1, y[:, None]), (log_p.exp() - at_label.float()).to(x.dtype)

    function = {
        "softmax": lambda x, y: torch.softmax(x, -1),
        "loss": lambda x, y: torch.nn.functional.cross_entropy(x, y, reduction="none"),
        "loss + gradient": loss_and_gradient,
    }[job]
    x = torch.from_dlpack(raw).view(getattr(torch, dtype)).view(len(labels), -1)
    y = torch.from_dlpack(labels)
    torch.compiler.reset()
    seconds = [
        memory.seconds(partial(form, x, y)) for form in (function, torch.compile(function, dynamic=False))
    ]
    torch.cuda.empty_cache()
    return seconds


def report_shape(backend: Backend, memory: Memory, torch: Any, name: str, count: int, width: int) -> None:
    module, dtype = memory.module, FLOATS[name]
    raw = random_bytes(module, dtype, count * width)
    raw_output = module.empty_like(raw)
    logits, output = (memory.typed(array, dtype, (count, width, 1)) for array in (raw, raw_output))
    labels = module.asarray(np.random.default_rng(0).integers(width, size=count))
    copy_rate = 2 * raw.nbytes / 1e9 / memory.seconds(partial(memory.copy, raw_output, raw))
    for job, tensors in JOBS.items():
        math = RowMath("none" if job == "softmax" else "sparse", width, FLOAT32)
        rows = (
            Rows(count, 1)
            if job == "softmax"
            else Rows(count, 1, labels, columns={"value": module.empty(count, FLOAT32)})
        )
        tile = Tile(0, logits, output=output if tensors == 2 else None)
        seconds = [memory.seconds(partial(backend.whole, math, rows, tile))]
        seconds += torch_seconds(torch, memory, job, raw, name, labels) if torch else []
        rate, *rivals = (tensors * raw.nbytes / 1e9 / each for each in seconds)
        targets = {
            "copy": width >= COPY_TARGET_WIDTH and rate < COPY_TARGET * copy_rate,
            "compiled": bool(rivals) and rate < rivals[1],
        }
        cells = [job, name, width, f"{rate:.2f}", f"{copy_rate:.2f}", f"{rate / copy_rate:.0%}"]
        cells += [f"{rival:.2f}" for rival in rivals] or ["-", "-"]
        cells.append(
            ", ".join(target for target, missed in targets.items() if missed) if memory.on_gpu else "-"
        )
        print("|", " | ".join(map(str, cells)), "|")


def report_kernels(backend: Backend, memory: Memory, widths: Sequence[int], nbytes: int) -> None:
    torch = usable_torch(memory)
    print(f"GB/s of logits read and outputs written, on {nbytes >> 20} MiB of logits.")
    if not torch:
        print("PyTorch is not installed for this device, so its columns are empty.")
    print("\n| job | dtype | classes | xent | copy | of copy | eager | compiled | targets missed |")
    print("|---" * 9 + "|")
    for name in ("float32", "bfloat16"):
        for width in widths:
            report_shape(
                backend, memory, torch, name, max(1, nbytes // (width * FLOATS[name].itemsize)), width
            )


def report_file(backend: str, memory: Memory, nbytes: int) -> None:
    count = max(1, nbytes // (FILE_WIDTH * FLOAT32.itemsize))
    labels = np.random.default_rng(0).integers(FILE_WIDTH, size=count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits.npy"
        np.save(path, random_bytes(np, FLOAT32, count * FILE_WIDTH).view(FLOAT32).reshape(count, FILE_WIDTH))
        rate = (
            path.stat().st_size / 1e9 / memory.seconds(partial(xentcli.loss, path, labels, backend=backend))
        )

    host = open_backend(backend).allocate(min(nbytes, 256 << 20))
    host[:] = 1
    target = memory.module.empty(host.shape, BYTE)
    transfer = partial(target.set, host) if memory.on_gpu else partial(np.copyto, target, host)
    limit = host.nbytes / 1e9 / memory.seconds(transfer)
    print(f"loss from a cached file of {count} x {FILE_WIDTH} float32: {rate:.2f} GB/s")
    print(f"{'pinned host-to-device' if memory.on_gpu else 'host'} copy: {limit:.2f} GB/s")
    print(f"ratio: {rate / limit:.0%}" + (f" (target: {TRANSFER_TARGET:.0%})" if memory.on_gpu else ""))
