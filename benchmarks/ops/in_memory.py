"""Calls on 100 million float32 values that are already in memory. Gradients fill a reused array."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module

import numpy as np
from harness.checks import check_gradient, check_mean, mean_loss
from harness.files import Scale
from harness.race import FLOOR, XENT, Contender, Race
from harness.rows import Bench, row
from inputs.synthetic import normal
from peers import floor, streaming

ROWS = {10: 10_000_000, 1000: 100_000, 50_257: 2048}
IN_BLOCKS = ("numpy", "torch", "jax", "tensorflow")
COMPILED, AUTOGRAD = "torch-compile", "torch-compile, autograd"
# Idle OpenMP threads spin for a while, which the next contender would pay for.
SETTLE_SECONDS = 0.03

# The mean loss, and the gradient if there is one.
Run = Callable[[], tuple[float, np.ndarray | None]]


@lru_cache(maxsize=1)
def inputs(width: int, scale: Scale) -> tuple[np.ndarray, np.ndarray, float]:
    rows = scale.of(ROWS[width])
    logits, labels = normal((rows, width), 3, seed=0), np.random.default_rng(1).integers(width, size=rows)
    return logits, labels, mean_loss(logits, labels)


@lru_cache(maxsize=1)
def gradient_buffer(shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, np.nan, np.float32)


def with_torch_threads(threads: int, run: Run) -> Run:
    """Both PyTorch peers live in this process, and the setting is global."""

    def configured() -> tuple[float, np.ndarray | None]:
        import_module("torch").set_num_threads(threads)
        return run()

    return configured


def in_blocks(peer: str, logits: np.ndarray, labels: np.ndarray, gradient: np.ndarray | None) -> Run:
    kernels = import_module(f"peers.with_{peer}")

    def run() -> tuple[float, np.ndarray | None]:
        if gradient is None:
            return streaming.mean_loss(kernels, logits, labels), None
        return streaming.mean_loss_with_gradient(kernels, logits, labels, gradient.__setitem__), gradient

    return with_torch_threads(1, run) if peer == "torch" else run


def compiled(logits: np.ndarray, labels: np.ndarray, gradient: np.ndarray | None) -> dict[str, Run]:
    """On the whole array, which torch.compile itself streams and spreads over the cores."""
    kernels = import_module("peers.with_torch_compile")

    def mean_of(function: Callable[..., tuple[float, np.ndarray | None]], *out: np.ndarray) -> Run:
        def run() -> tuple[float, np.ndarray | None]:
            total, result = function(logits, labels, *out)
            return total / len(labels), result

        return with_torch_threads(streaming.THREADS, run)

    if gradient is None:
        return {COMPILED: mean_of(lambda *arrays: (kernels.loss(*arrays), None))}
    return {COMPILED: mean_of(kernels.loss_backprop, gradient), AUTOGRAD: mean_of(kernels.loss_autograd)}


def race_in_memory(work: str, width: int, bench: Bench) -> Race:
    logits, labels, expected = inputs(width, bench.scale)
    gradient = gradient_buffer(logits.shape) if work == "gradient" else None

    def by_xent() -> tuple[float, np.ndarray | None]:
        return bench.build.call("loss", logits, labels, backprop=gradient).loss_mean, gradient

    def check(result: tuple[float, np.ndarray | None]) -> None:
        try:
            check_mean(result[0], expected)
            if gradient is not None:
                check_gradient(result[1], logits, labels)
        finally:
            # Or the next contender would pass on this one's gradient.
            if gradient is not None:
                gradient.fill(np.nan)

    runs: dict[str, Run] = {}
    for peer in bench.peers:
        if peer == COMPILED:
            runs |= compiled(logits, labels, gradient)
        elif peer in IN_BLOCKS:
            runs[peer] = in_blocks(peer, logits, labels, gradient)
    contenders = {
        XENT: Contender(by_xent, check),
        **{peer: Contender(run, check, is_peer=True) for peer, run in runs.items()},
    }
    if gradient is None:
        contenders[FLOOR] = Contender(partial(floor.read_arrays, logits, labels), None)
        title, rivals = "loss", ((COMPILED,),)
    else:
        contenders[FLOOR] = Contender(partial(floor.copy_array, logits, gradient), None)
        title = "loss and gradient"
        rivals = ((COMPILED,), (AUTOGRAD,))
    settle = partial(time.sleep, SETTLE_SECONDS)
    return Race(f"{title} in memory, {width:,} classes", contenders, rivals, settle)


for width in ROWS:
    for work in ("loss", "gradient"):
        row(f"memory-{work}-{width}")(partial(race_in_memory, work, width))
