"""The Python calls on PyTorch tensors, beside their own kernels, a device copy and PyTorch."""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

from harness.tables import print_table

import xentcli

WIDTHS, DTYPES = (10, 1000, 50_257, 128_256), ("float32", "bfloat16")
LOGIT_BYTES, SMALL_LOGIT_BYTES = 3 << 30, 4 << 20
REPEATS, TINY_REPEATS, CHECKED_ROWS = 7, 1000, 64
# An update has no classes, so one width is enough.
UPDATE_WIDTH = 1000
HEADER = ("call", "dtype", "classes", "ms", "kernels, ms", "of a copy", "PyTorch, ms", "speed-up")


class Work(NamedTuple):
    name: str
    # Both give what is checked: a value, or a row of them, for each row.
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    # How many tensors of the logits' size it must read or write.
    tensors: int


class Bench:
    """Tensors of one dtype and width. For sycl they lie on the host, so its times include copies."""

    def __init__(self, backend: str, dtype: str, width: int, nbytes: int) -> None:
        import torch

        self.torch, self.backend, self.on_gpu = torch, backend, backend == "cuda"
        self.dtype, self.width = getattr(torch, dtype), width
        self.shape = (max(1, nbytes // (width * self.dtype.itemsize)), width)
        self.device = "cuda" if self.on_gpu else "cpu"

    def logits(self) -> Any:
        return self.torch.empty(self.shape, dtype=self.dtype, device=self.device).normal_(0, 3)

    def call(
        self, function: Callable[..., Any], result: str, *inputs: Any, **options: Any
    ) -> Callable[[], Any]:
        return lambda: getattr(function(*inputs, backend=self.backend, **options), result)

    def compiled_works(self, x: Any) -> Iterator[Work]:
        """One at a time, since all their tensors would not fit beside the other processes'."""
        from peers import on_gpu

        labels = self.torch.randint(self.width, x.shape[:1], device=self.device)
        values = self.torch.empty(len(x), device=self.device)
        ours = self.call(xentcli.softmax, "output", x, output=True)
        yield Work("softmax", ours, partial(on_gpu.softmax, x), 2)
        ours = self.call(xentcli.loss, "output", x, labels, output=values)
        yield Work("loss", ours, partial(on_gpu.loss, x, labels), 1)
        ours = self.call(xentcli.loss, "backprop", x, labels, output=values, backprop=True)
        yield Work("loss and gradient", ours, lambda: on_gpu.loss_and_gradient(x, labels)[1], 2)
        self.release()
        other = self.logits()
        ours = self.call(xentcli.compare, "output", x, other, output=values)
        yield Work("compare", ours, partial(on_gpu.kl, x, other), 2)

    def eager_works(self, x: Any) -> Iterator[Work]:
        for k in [3] if self.width < 20 else [20, 256, min(self.width, 1024)]:
            ours = self.call(xentcli.softmax, "output", x, top_k=k, output=True, indices=True)
            yield Work(f"top {k}", ours, lambda k=k: x.softmax(-1).topk(k).values, 1)
        if self.width == UPDATE_WIDTH:
            update, output = self.logits(), self.torch.empty_like(x)
            ours = self.call(xentcli.update, "output", x, update, op="sub", scale=0.5, output=output)
            yield Work("update", ours, partial(self.torch.sub, x, update, alpha=0.5), 3)

    def build_kernels(self) -> None:
        """If other processes leave no room, the first timed run builds them."""
        with suppress(self.torch.OutOfMemoryError, xentcli.XentError):
            for work in self.compiled_works(self.logits()):
                work.peer()
                work.ours()

    def release(self) -> None:
        if self.on_gpu:
            self.torch.cuda.empty_cache()

    def seconds(self, action: Callable[[], object], repeats: int = REPEATS) -> float:
        """The median by the host's clock, after one run that builds kernels."""
        times = []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            action()
            if self.on_gpu:
                self.torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def kernel_seconds(self, action: Callable[[], object]) -> float:
        """Of all kernels that a call launches, as CUDA's profiling interface reports them."""
        if not self.on_gpu:
            return float("nan")
        profiler = self.torch.profiler
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(3):
                action()
        events = [event for event in profile.events() if event.device_type.name == "CUDA"]
        return sum(event.device_time for event in events if not event.name.startswith("Mem")) / 3e6

    def check(self, work: Work) -> None:
        ours, theirs = (self.torch.as_tensor(run())[-CHECKED_ROWS:].float() for run in (work.ours, work.peer))
        self.torch.testing.assert_close(
            ours, theirs, rtol=2e-2, atol=1e-5, msg=lambda why: f"{work.name}: {why}"
        )

    def rows(self) -> Iterator[list[str]]:
        x = self.logits()
        copy_seconds = self.seconds(partial(self.torch.empty_like(x).copy_, x)) / 2
        works = [*self.compiled_works(x), *self.eager_works(x)]
        times = [(self.seconds(work.ours), self.seconds(work.peer)) for work in works]
        # The profiler comes last, because it may leave launches slower.
        for work, (ours, peer) in zip(works, times, strict=True):
            self.check(work)
            kernels, of_copy = self.kernel_seconds(work.ours), work.tensors * copy_seconds / ours
            figures = f"{1e3 * ours:.2f} {1e3 * kernels:.2f} {of_copy:.0%} {1e3 * peer:.2f} {peer / ours:.2f}"
            case = [work.name, str(self.dtype).removeprefix("torch."), f"{self.width:,}"]
            yield [*case, *figures.split()]

    def tiny_rows(self) -> Iterator[list[str]]:
        x, other, output = (self.torch.randn(8, 10, device=self.device) for _ in range(3))
        labels = self.torch.arange(8, device=self.device)
        for name, run in {
            "softmax": self.call(xentcli.softmax, "output", x, output=output),
            "loss": self.call(xentcli.loss, "loss_mean", x, labels),
            "loss and gradient": self.call(xentcli.loss, "backprop", x, labels, backprop=output),
            "compare": self.call(xentcli.compare, "kl_mean", x, other),
            "update": self.call(xentcli.update, "output", x, other, op="add", output=output),
        }.items():
            seconds = self.seconds(run, TINY_REPEATS)
            yield [name, f"{1e3 * seconds:.3f}"]


def measure(
    all_built: Any, turn: Any, with_tiny: bool, *case: Any
) -> tuple[list[list[str]], list[list[str]]]:
    """Compiling takes far longer than measuring, so each case has a process. They measure one at a time."""
    try:
        bench = Bench(*case)
        bench.build_kernels()
        bench.release()
    finally:
        all_built.wait()
    with turn:
        try:
            return list(bench.tiny_rows() if with_tiny else ()), list(bench.rows())
        finally:
            bench.release()


def report(options: argparse.Namespace) -> bool:
    if not find_spec("torch"):
        print("This step needs PyTorch.")
        return False
    nbytes = SMALL_LOGIT_BYTES if options.small else LOGIT_BYTES
    cases, spawning = list(product(DTYPES, options.widths)), multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(len(cases), spawning) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        runs = [
            pool.submit(measure, *shared, case == cases[0], options.backend, *case, nbytes) for case in cases
        ]
        failures = [error for run in runs if (error := run.exception())]
    results = [run.result() for run in runs if not run.exception()]
    print(f"On {nbytes >> 20} MiB of logits. PyTorch is compiled, except for top k and update.")
    print_table(HEADER, [row for _, rows in results for row in rows])
    print_table(("call on 8 x 10 values", "ms"), [row for rows, _ in results for row in rows])
    for error in failures:
        print(error.__cause__ or error)
    return not failures
