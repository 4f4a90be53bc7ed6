"""The keywords that several functions take. Each class's docstring is added to those of its functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

from xentcli.tensors import Destination, Path, Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class JobKeywords(TypedDict, total=False):
    """
    Tensors:
        An input is a path, a pattern of paths, or an array: NumPy, CuPy, PyTorch, JAX, or any other
        with DLPack or the array interface. An output is a path, an array to fill, or True for a
        new array.

    Options of every job:
        dtype: of every floating-point output: "float16", "bfloat16", "float32" or "float64".
        backend, device: what computes: "cpu", "numpy", "cuda" or "sycl", and which of its devices.
            The default is "cpu", or for arrays on a GPU "cuda" on their device.
        threads, memory: how many threads compute, and the bound on their buffers.
        chunks, compression, zarr_format: the layout of Zarr outputs.
        overwrite: replace existing outputs.
        resume: continue an interrupted job, all of whose tensors are paths.
        strict: make warnings errors, and publish nothing.
        as_given: take the inputs as they are, where they look like a mistake and would be refused.
        dry_run: check the inputs and return the plan, but write nothing.
        fail_if: conditions on the result, such as "loss_mean>3", that raise if they hold.
        scheduler: the address of a Dask cluster to run on.
        progress_every: write a line of progress to stderr after each this many seconds.

    Raises:
        XentError: for every failure. Warnings are in the result's `warnings`, and go to the
            `xentcli` logger.
    """

    overwrite: bool
    dtype: DTypeLike | None
    chunks: str | Sequence[int] | None
    compression: Literal["none", "zstd", "lz4"] | None
    zarr_format: Literal[2, 3] | None
    dry_run: bool
    strict: bool
    as_given: bool
    fail_if: str | Sequence[str]
    resume: bool
    memory: int | str
    threads: int | None
    backend: Literal["cpu", "numpy", "cuda", "sycl"]
    device: int
    scheduler: str | None
    progress_every: float | None


class RowKeywords(JobKeywords, total=False):
    """
    Options of softmax, loss and compare:
        axis: the class axis, by number or by name.
        head: a matrix (C, D) or a model's folder. The input is then hidden states (..., D).
        head_bias: the bias of `head` (C,), in place of its own.
        final_norm: the hidden states were saved before the model's final norm, so apply it.
        plain_head: use each head's matrix and bias alone, without the model's other steps.
        temperature: divides the logits.
        softcap: uses softcap * tanh(x / softcap) for each logit x, before the temperature.
        from_probs: the stored values are probabilities; unsigned integers are taken over each row's sum.
        classes: use the first so many classes alone, for padded vocabularies.
        missing: for absent chunks of logits, which are otherwise refused: "fill" reads the fill value, and
            "skip" ignores the rows whose chunks are all absent.
        ome: write each Zarr output as an OME-Zarr image, on the input's axes.
    """

    axis: int | str
    head: Tensor | None
    head_bias: Tensor | None
    final_norm: bool
    plain_head: bool
    temperature: float
    softcap: float | None
    from_probs: bool
    classes: int | None
    missing: Literal["fill", "skip"] | None
    ome: bool


class ScoreKeywords(RowKeywords, total=False):
    """
    Options of loss and compare:
        shift: score position i against label i + 1, as causal language models do.
        mask: rows with a 0 here are ignored (...).
        label_mask: rows whose label has a 0 here are ignored (...); it moves with the labels.
        ignore_index: rows with this label are ignored.
        head_backprop: the gradient with respect to the head's matrix, in its stored shape.
        head_bias_backprop: the gradient with respect to the head's bias (C,), whether or not it has one.
        reduction: the total whose gradients are written.
        worst: list so many of the highest rows.
        per_file: report the means of each file of a pattern, in `files`.
        plot: draw the rows' values, as PNG, SVG or PDF.
    """

    shift: bool
    mask: Tensor | None
    label_mask: Tensor | None
    ignore_index: int
    head_backprop: Destination | None
    head_bias_backprop: Destination | None
    reduction: Literal["sum", "mean"]
    worst: int
    per_file: bool
    plot: Path | None
