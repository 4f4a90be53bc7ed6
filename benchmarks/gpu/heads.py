"""`xentcli.loss` from hidden states on PyTorch tensors, beside the bare product and cut-cross-entropy."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from harness.tables import print_table

import xentcli

# Tokens, classes and the width of a hidden state.
SHAPES, SMALL_SHAPES = [(32_768, 128_256, 4096), (32_768, 50_257, 768)], [(256, 1101, 64)]
REPEATS, CHECKED_ROWS, PRODUCT_ROWS = 7, 64, 4096
PRODUCT, LOSS, PEER = "the product alone", "xent loss", "cut-cross-entropy"


def median_seconds(works: dict[str, Callable[[], object]], wait: Callable[[], None]) -> dict[str, float]:
    """In turns, since a GPU slows down as it warms up. The first turn builds kernels."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + REPEATS):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def check(torch: Any, result: Any, hidden: Any, head: Any, labels: Any) -> None:
    """The last rows' losses and gradients, against float64."""
    states = hidden[-CHECKED_ROWS:].double().requires_grad_()
    losses = torch.nn.functional.cross_entropy(
        states @ head.double().T, labels[-CHECKED_ROWS:], reduction="none"
    )
    losses.sum().backward()
    output, gradient = (
        torch.as_tensor(each)[-CHECKED_ROWS:].double() for each in (result.output, result.backprop)
    )
    torch.testing.assert_close(output, losses.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient, states.grad, rtol=0, atol=1e-4 * states.grad.abs().max().item())


def rows(backend: str, tokens: int, classes: int, width: int) -> Iterator[list[str]]:
    import torch

    on_gpu = backend == "cuda"
    device = "cuda" if on_gpu else "cpu"
    hidden = torch.randn(tokens, width, device=device).bfloat16()
    head = (torch.randn(classes, width, device=device) * 3 / width**0.5).bfloat16()
    labels, mask = torch.randint(classes, (tokens,), device=device), torch.rand(tokens, device=device) < 0.5
    loss = partial(xentcli.loss, labels=labels, head=head, backend=backend)
    check(torch, loss(hidden, output=True, backprop=True, dtype="float32"), hidden, head, labels)

    # Padded, because an odd number of classes would keep the product from the fastest kernels.
    padded = torch.nn.functional.pad(head, (0, 0, 0, -classes % 64))
    multiply = partial(torch.mm, out_dtype=torch.float32) if on_gpu else torch.mm

    def product() -> None:
        for band in hidden.split(PRODUCT_ROWS):
            multiply(band, padded.T)

    works = {PRODUCT: product, LOSS: partial(loss, hidden)}
    if on_gpu and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        works[PEER] = partial(linear_cross_entropy, hidden, head, labels)
        assert abs(works[PEER]().item() / loss(hidden).loss_mean - 1) < 1e-2
    works["xent, half masked"] = partial(loss, hidden, mask=mask)
    works["xent with backprop"] = partial(loss, hidden, backprop=True)
    works["xent, float32 hidden states"] = partial(loss, hidden.float())
    seconds = median_seconds(works, torch.cuda.synchronize if on_gpu else lambda: None)

    for name, taken in seconds.items():
        yield [f"{classes:,} x {width}", name, f"{1e3 * taken:.1f}", f"{seconds[PRODUCT] / taken:.0%}"]


def report(options: argparse.Namespace) -> bool:
    if not find_spec("torch"):
        print("This step needs PyTorch.")
        return False
    if not find_spec("cut_cross_entropy"):
        print("To time the peer too: pip install cut-cross-entropy")
    shapes = SMALL_SHAPES if options.small else SHAPES
    print(f"{shapes[0][0]:,} tokens, in bfloat16 with float32 logits.")
    table = (row for shape in shapes for row in rows(options.backend, *shape))
    print_table(("head", "work", "ms", "of the product's speed"), table)
    return True
