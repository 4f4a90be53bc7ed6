"""Every row of distilgpt2's logits against float64, beside other libraries, and backprop's peak memory.

Tables go to stdout, as Markdown. The exit status is 1 if xent misses a bound.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from backends.instruction_sets import cpu_paths
from harness import reference
from harness.arguments import argument_parser
from harness.checks import load
from harness.files import Scale, scratch_folder
from harness.processes import MEMORY_ALLOWANCE_MIB, xent, xent_with_peak
from harness.reference import for_every_row, relative_errors
from harness.tables import describe_machine, print_table, verdict, versions
from inputs import language_model

LOSS_BOUND, PERPLEXITY_BOUND, GRADIENT_BOUND = 2e-6, 1e-5, 1e-5
# PyTorch's own perplexity is off by about 1e-5, by how much depending on the processor.
AGREEMENT_BOUND = 1e-4
KL_BOUND, KL_SLACK = 1e-3, 1e-9
BUDGET_MIB = 128


def torch_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    import torch

    tensors = (torch.tensor(logits), torch.tensor(labels))
    return torch.nn.functional.cross_entropy(*tensors, reduction="none").numpy()


def jax_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    import jax

    return -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(labels)), labels]


def tensorflow_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    import tensorflow as tf

    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits).numpy()


LIBRARIES = {"torch": torch_losses, "jax": jax_losses, "tensorflow": tensorflow_losses}


def perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean(dtype=np.float64)))


def report_losses(scale: Scale, out: Path) -> tuple[float, float, float]:
    """Over all backends, the worst error of a row, of the perplexity, and its distance from PyTorch's."""
    paths = (language_model.logits(scale), language_model.labels(scale))
    arrays = tuple(map(load, paths))
    exact = for_every_row(reference.losses, *arrays)
    runs: dict[str, Callable[..., dict[str, float]]] = {
        **{f"xent, {path}": partial(xent, XENT_CPU_PATH=path) for path in cpu_paths()},
        "xent, numpy": lambda *arguments: xent(*arguments, "--backend=numpy"),
    }
    results = {}
    for name, run in runs.items():
        summary = run("loss", *paths, "-o", out / "loss.npy", "--overwrite")
        results[name] = relative_errors(np.load(out / "loss.npy"), exact), summary["perplexity"]
    for name in filter(find_spec, LIBRARIES):
        losses = for_every_row(LIBRARIES[name], *arrays)
        results[versions(name)] = relative_errors(losses, exact), perplexity(losses)

    print(f"\n{len(exact):,} rows, with losses from {exact.min():.1e} to {exact.max():.1f}.")
    lines = [
        (name, f"{errors.max():.1e}", f"{np.median(errors):.1e}", (errors > LOSS_BOUND).sum(), f"{value:.6f}")
        for name, (errors, value) in results.items()
    ]
    header = ("Loss by", "Worst relative error", "Median", f"Rows over {LOSS_BOUND:.0e}", "Perplexity")
    print_table(header, [*lines, ("float64", "", "", "", f"{perplexity(exact):.6f}")])
    theirs = results[versions("torch")][1]
    return (
        np.max([results[name][0] for name in runs]),
        np.max([abs(results[name][1] / perplexity(exact) - 1) for name in runs]),
        np.max([abs(results[name][1] / theirs - 1) for name in runs]),
    )


def measure_backprop(scale: Scale, out: Path) -> tuple[float, float]:
    """The worst error of any value, and the peak resident MiB."""
    paths = (language_model.logits(scale), language_model.labels(scale), out / "backprop.npy")
    _, peak = xent_with_peak("loss", *paths[:2], "--backprop", paths[2], "--memory", f"{BUDGET_MIB}MiB")

    def worst(logits: np.ndarray, labels: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return relative_errors(actual, reference.gradient(logits, labels)).max(axis=1)

    return for_every_row(worst, *map(load, paths)).max(), peak


def measure_divergence(scale: Scale, out: Path) -> float:
    paths = (language_model.logits(scale), language_model.logits_int8(scale))
    xent("compare", *paths, "-o", out / "kl.npy")
    exact = for_every_row(reference.divergences, *map(load, paths))
    # Within KL_BOUND exactly where the difference is within KL_BOUND * exact + KL_SLACK.
    return (np.abs(np.load(out / "kl.npy") - exact) / (exact + KL_SLACK / KL_BOUND)).max()


def main() -> int:
    scale = Scale(argument_parser(__doc__).parse_args().small)
    if not find_spec("torch"):
        sys.exit("the perplexity is compared with PyTorch's: pip install --group bench")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(f"{describe_machine()}.")
    with scratch_folder() as out:
        loss_error, perplexity_error, disagreement = report_losses(scale, out)
        gradient_error, peak = measure_backprop(scale, out)
        divergence_error = measure_divergence(scale, out)
    allowed = BUDGET_MIB + MEMORY_ALLOWANCE_MIB
    figures = (
        ("worst relative error of a row's loss", loss_error, LOSS_BOUND, ".1e"),
        ("relative error of the perplexity", perplexity_error, PERPLEXITY_BOUND, ".1e"),
        ("relative difference from PyTorch's perplexity", disagreement, AGREEMENT_BOUND, ".1e"),
        ("worst relative error of a gradient value", gradient_error, GRADIENT_BOUND, ".1e"),
        ("worst relative error of a row's KL to int8 weights", divergence_error, KL_BOUND, ".1e"),
        (f"peak resident MiB of `--backprop` under `--memory {BUDGET_MIB}MiB`", peak, allowed, ".0f"),
    )
    print_table(
        ("xent", "Measured", "At most", "Verdict"),
        (
            (title, format(value, form), format(bound, form), verdict(value <= bound))
            for title, value, bound, form in figures
        ),
    )
    return int(not all(value <= bound for _, value, bound, _ in figures))
