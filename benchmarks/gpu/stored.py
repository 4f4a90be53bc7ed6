"""Commands on files that are in memory already: cuda beside the bus, and cpu on ever more threads."""

import argparse
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness.processes import timed, xent
from harness.tables import print_table

REPEATS = 3
# The file repeats this many bytes of random rows.
SAMPLE_BYTES = 16 << 20
SMALL_DIVISOR = 512


@contextmanager
def inputs(options: argparse.Namespace, rows: int, width: int, dtype: str) -> Iterator[tuple[Path, Path]]:
    """Logits and labels."""
    rows, random = max(1, rows // SMALL_DIVISOR) if options.small else rows, np.random.default_rng(0)
    sample = random.normal(0, 3, (SAMPLE_BYTES // (width * np.dtype(dtype).itemsize), width)).astype(dtype)
    with TemporaryDirectory(dir=options.folder) as folder:
        logits, labels = Path(folder, "logits.npy"), Path(folder, "labels.npy")
        np.save(labels, random.integers(width, size=rows))
        stored = np.lib.format.open_memmap(logits, "w+", dtype, (rows, width))

        def fill(start: int) -> None:
            stored[start : start + len(sample)] = sample[: rows - start]

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, range(0, rows, len(sample))))
        stored.flush()
        yield logits, labels


def loss_seconds(*contenders: Sequence[object], repeats: int = REPEATS) -> list[tuple[float, float]]:
    """For each list of arguments, the medians of the job's own seconds and the process's. They take turns."""
    rounds = [
        [timed(lambda given=given: xent("loss", *given)) for given in contenders] for _ in range(repeats)
    ]
    return [
        (
            statistics.median(summary["seconds"] for _, summary in runs),
            statistics.median(whole for whole, _ in runs),
        )
        for runs in zip(*rounds, strict=True)
    ]


def pinned_rate() -> float:
    """Bytes a second from pinned memory to the GPU."""
    import cupy
    import cupyx

    host = cupyx.zeros_pinned(256 << 20, np.uint8)
    target, times = cupy.empty(host.shape, np.uint8), []
    for _ in range(10):
        start = time.perf_counter()
        target.set(host)
        cupy.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
    return host.nbytes / statistics.median(times)


def report_file(options: argparse.Namespace) -> bool:
    device = ("--backend", options.backend)
    contenders = [device, (*device, "--memory", "8GiB"), ("--backend", "cpu")]
    with inputs(options, 65_536, 50_257, "float32") as files:
        nbytes = files[0].stat().st_size
        xent("loss", *files, *device)  # builds the kernels
        times = loss_seconds(*((*files, *flags) for flags in contenders))
    bus = pinned_rate() if options.backend == "cuda" else float("nan")
    print(f"The loss of {nbytes / 1e9:.1f} GB of float32. The pinned upload rate is {bus / 1e9:.1f} GB/s.")
    print_table(
        ("options", "job, s", "process, s", "GB/s", "of the upload rate"),
        (
            (
                " ".join(flags),
                f"{job:.2f}",
                f"{whole:.2f}",
                f"{nbytes / job / 1e9:.1f}",
                f"{nbytes / job / bus:.0%}",
            )
            for flags, (job, whole) in zip(contenders, times, strict=True)
        ),
    )
    return True


def report_threads(options: argparse.Namespace) -> bool:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({max(1, cores // 4), max(1, cores // 2), cores})
    with inputs(options, 100_000_000, 10, "float32") as files:
        short = loss_seconds(*((*files, "--threads", count) for count in counts), repeats=5)
    with inputs(options, 32_768, 50_257, "float16") as files:
        nbytes, gradient = (
            files[0].stat().st_size,
            ("--backprop", files[0].with_name("out.npy"), "--overwrite"),
        )
        written = loss_seconds(*((*files, *gradient, "--threads", count) for count in counts), repeats=1)
    print(f"The job's own seconds with --backend cpu, on files in {options.folder}.")
    print_table(
        ("threads", "loss of rows of 10 classes, s", f"gradient of {nbytes / 1e9:.1f} GB, s", "GB/s written"),
        (
            (count, f"{loss:.3f}", f"{writing:.2f}", f"{nbytes / writing / 1e9:.1f}")
            for count, (loss, _), (writing, _) in zip(counts, short, written, strict=True)
        ),
    )
    return True
