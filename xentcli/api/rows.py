"""The Python forms of softmax, loss and compare."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from xentcli.api.calling import job
from xentcli.tensors import Destination, Path, Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


@job
def softmax(
    logits: Tensor,
    *,
    output: Destination | None = None,
    log: bool = False,
    top_k: int | None = None,
    indices: Destination | None = None,
    indices_dtype: DTypeLike = "int32",
    write: Mapping[str, Destination] | None = None,
    axis: int | str = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    from_probs: bool = False,
    classes: int | None = None,
    head: Tensor | None = None,
    head_bias: Tensor | None = None,
    final_norm: bool = False,
    plain_head: bool = False,
    missing: Literal["fill", "skip"] | None = None,
    ome: bool = False,
    dtype: DTypeLike | None = None,
    backend: Literal["cpu", "numpy", "cuda", "sycl"] = "cpu",
    device: int = 0,
    threads: int | None = None,
    memory: int | str = "512MiB",
    chunks: str | Sequence[int] | None = None,
    compression: Literal["none", "zstd", "lz4"] | None = None,
    zarr_format: Literal[2, 3] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    strict: bool = False,
    as_given: bool = False,
    dry_run: bool = False,
    fail_if: str | Sequence[str] = (),
    scheduler: str | None = None,
    progress_every: float | None = None,
) -> None:
    """Probabilities along the class axis: p = exp(z - logsumexp(z)), with z = logits / temperature.

    Args:
        logits: floats of shape (..., C).
        output: the probabilities, in the shape and dtype of the logits; with `top_k`, (..., K).
            With `dtype="uint8"` they are round(255 * p).
        log: write their logarithms.
        top_k: keep each row's K largest, largest first.
        indices: their classes as int32 (..., K), or without `top_k` the argmax (...).
        indices_dtype: or "uint8" or "uint16", whose largest value marks a non-finite row.
        write: more outputs (...) by name, as in {"entropy": True}, which gives `result.entropy`:
            "entropy", "logsumexp", "confidence" and "predicted".
        axis: the class axis, by number or by name.
        temperature: divides the logits.
        softcap: uses softcap * tanh(x / softcap) for each logit x, before the temperature.
        from_probs: the stored values are probabilities; unsigned integers are taken over each row's sum.
        classes: use the first so many classes alone, for padded vocabularies.
        head: a matrix (C, D) or a model's folder. The input is then hidden states (..., D).
        head_bias: the bias of `head` (C,), in place of its own.
        final_norm: the hidden states were saved before the model's final norm, so apply it.
        plain_head: use each head's matrix and bias alone, without the model's other steps.
        missing: for absent chunks of logits, which are otherwise refused: "fill" reads the fill value, and
            "skip" ignores the rows whose chunks are all absent.
        ome: write each Zarr output as an OME-Zarr image, on the input's axes.

    Returns:
        The outputs, and `rows`, `classes` and `nonfinite`.

    >>> softmax([[0.0, 0.0]], output=True).output
    array([[0.5, 0.5]])
    """


@job
def loss(
    logits: Tensor,
    labels: Tensor,
    *,
    output: Destination | None = None,
    backprop: Destination | None = None,
    class_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    top_k: int | None = None,
    per_class: bool = False,
    calibration: bool = False,
    fit_temperature: bool = False,
    write: Mapping[str, Destination] | None = None,
    reduction: Literal["sum", "mean"] = "sum",
    ignore_index: int = -100,
    mask: Tensor | None = None,
    label_mask: Tensor | None = None,
    shift: bool = False,
    worst: int = 0,
    plot: Path | None = None,
    axis: int | str = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    from_probs: bool = False,
    classes: int | None = None,
    head: Tensor | None = None,
    head_bias: Tensor | None = None,
    final_norm: bool = False,
    plain_head: bool = False,
    missing: Literal["fill", "skip"] | None = None,
    ome: bool = False,
    dtype: DTypeLike | None = None,
    backend: Literal["cpu", "numpy", "cuda", "sycl"] = "cpu",
    device: int = 0,
    threads: int | None = None,
    memory: int | str = "512MiB",
    chunks: str | Sequence[int] | None = None,
    compression: Literal["none", "zstd", "lz4"] | None = None,
    zarr_format: Literal[2, 3] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    strict: bool = False,
    as_given: bool = False,
    dry_run: bool = False,
    fail_if: str | Sequence[str] = (),
    scheduler: str | None = None,
    progress_every: float | None = None,
) -> None:
    """Cross-entropy in nats: logsumexp(z) - z[label] for each row, with z = logits / temperature.

    Args:
        logits: floats of shape (..., C).
        labels: a class for each row (...), or a distribution for each (..., C).
        output: each row's loss (...).
        backprop: the gradient with respect to the logits, in their shape and dtype.
        class_weights: a weight for each class (C,).
        sample_weights: a weight for each row (...); 0 ignores the row.
        label_smoothing: the share of each label that is spread over all classes.
        z_loss: adds z_loss * logsumexp(z)^2 to each row.
        top_k: report `top_k_accuracy`.
        per_class: report `per_class`, `recall_mean`, `dice_mean` and `iou_mean`.
        calibration: report `ece`, `brier`, `entropy_mean` and the bins, in `calibration`.
        fit_temperature: find the `temperature` of least mean loss, and use it.
        write: more outputs by name, as in {"entropy": True}, which gives `result.entropy`. For each row
            (...): "entropy", "logsumexp", "confidence", "predicted" and "rank". Along the last axis of
            the rows: "sequence_sum", "sequence_rows" and "sequence_matches". And "confusion" (C, C).
        reduction: the total that `backprop` differentiates.
        ignore_index: rows with this label are ignored.
        mask: rows with a 0 here are ignored (...).
        label_mask: rows whose label has a 0 here are ignored (...); it moves with the labels.
        shift: score position i against label i + 1, as causal language models do.
        worst: list so many of the highest rows.
        plot: draw the rows' values, as PNG, SVG or PDF.
        axis: the class axis, by number or by name.
        temperature: divides the logits.
        softcap: uses softcap * tanh(x / softcap) for each logit x, before the temperature.
        from_probs: the stored values are probabilities; unsigned integers are taken over each row's sum.
        classes: use the first so many classes alone, for padded vocabularies.
        head: a matrix (C, D) or a model's folder. The input is then hidden states (..., D).
        head_bias: the bias of `head` (C,), in place of its own.
        final_norm: the hidden states were saved before the model's final norm, so apply it.
        plain_head: use each head's matrix and bias alone, without the model's other steps.
        missing: for absent chunks of logits, which are otherwise refused: "fill" reads the fill value, and
            "skip" ignores the rows whose chunks are all absent.
        ome: write each Zarr output as an OME-Zarr image, on the input's axes.

    Returns:
        The outputs, and `loss_mean`, `loss_sum`, `weight_sum`, `rows`, `classes`, `ignored`,
        `nonfinite` and `worst`; with sparse labels also `perplexity` and `accuracy`.

    >>> result = loss([[20.0, 0.0]], [0], backprop=True)
    >>> f"{result.loss_mean:.7e}", result.backprop.shape
    ('2.0611536e-09', (1, 2))
    """


@job
def compare(
    reference: Tensor,
    candidate: Tensor,
    *,
    output: Destination | None = None,
    labels: Tensor | None = None,
    backprop: Destination | None = None,
    reference_indices: Tensor | None = None,
    tail: Literal["bucket", "renormalise"] = "bucket",
    write: Mapping[str, Destination] | None = None,
    reduction: Literal["sum", "mean"] = "sum",
    ignore_index: int = -100,
    mask: Tensor | None = None,
    label_mask: Tensor | None = None,
    shift: bool = False,
    worst: int = 0,
    plot: Path | None = None,
    axis: int | str = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    from_probs: bool = False,
    classes: int | None = None,
    head: Tensor | None = None,
    head_bias: Tensor | None = None,
    final_norm: bool = False,
    plain_head: bool = False,
    reference_head: Tensor | None = None,
    candidate_head: Tensor | None = None,
    missing: Literal["fill", "skip"] | None = None,
    ome: bool = False,
    dtype: DTypeLike | None = None,
    backend: Literal["cpu", "numpy", "cuda", "sycl"] = "cpu",
    device: int = 0,
    threads: int | None = None,
    memory: int | str = "512MiB",
    chunks: str | Sequence[int] | None = None,
    compression: Literal["none", "zstd", "lz4"] | None = None,
    zarr_format: Literal[2, 3] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    strict: bool = False,
    as_given: bool = False,
    dry_run: bool = False,
    fail_if: str | Sequence[str] = (),
    scheduler: str | None = None,
    progress_every: float | None = None,
) -> None:
    """KL(reference || candidate) in nats: sum_c p_c * (log p_c - log q_c) for each row.

    Args:
        reference, candidate: logits of shape (..., C), whose softmaxes are p and q.
        output: each row's KL (...).
        labels: a class for each row (...), to report both perplexities.
        backprop: the gradient with respect to the candidate, in its shape and dtype.
        reference_indices: classes (..., K), padded with -1, whose log-probabilities `reference` holds.
        tail: with those, "bucket" takes all other classes as one, and "renormalise" leaves them out.
        write: more outputs by name, as in {"sequence_sum": True}: "delta_p" (...), and along the last
            axis of the rows "sequence_sum", "sequence_rows" and "sequence_matches".
        reduction: the total that `backprop` differentiates.
        ignore_index: rows with this label are ignored.
        mask: rows with a 0 here are ignored (...).
        label_mask: rows whose label has a 0 here are ignored (...); it moves with the labels.
        shift: score position i against label i + 1, as causal language models do.
        worst: list so many of the highest rows.
        plot: draw the rows' values, as PNG, SVG or PDF.
        axis: the class axis, by number or by name.
        temperature: divides the logits.
        softcap: uses softcap * tanh(x / softcap) for each logit x, before the temperature.
        from_probs: the stored values are probabilities; unsigned integers are taken over each row's sum.
        classes: use the first so many classes alone, for padded vocabularies.
        head: a matrix (C, D) or a model's folder. The input is then hidden states (..., D).
        head_bias: the bias of `head` (C,), in place of its own.
        final_norm: the hidden states were saved before the model's final norm, so apply it.
        plain_head: use each head's matrix and bias alone, without the model's other steps.
        reference_head: as `head`, for the reference alone.
        candidate_head: as `head`, for the candidate alone.
        missing: for absent chunks of logits, which are otherwise refused: "fill" reads the fill value, and
            "skip" ignores the rows whose chunks are all absent.
        ome: write each Zarr output as an OME-Zarr image, on the input's axes.

    Returns:
        The outputs, and `kl_mean`, `kl_stderr`, `kl_median`, `kl_p90`, `kl_p99`, `kl_p999`, `kl_max`,
        `top1_agreement`, `top1_agreement_stderr`, `rows`, `classes`, `ignored`, `nonfinite` and `worst`.
        With labels also `reference_perplexity`, `candidate_perplexity`, `perplexity_ratio`,
        `perplexity_ratio_stderr`, `delta_p_mean` and `delta_p_rms`; with a top k, `covered_mass`.

    >>> compare([[2.0, 3.0]], [[2.0, 3.0]]).kl_mean
    0.0
    """
