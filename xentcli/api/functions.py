"""The public functions. Those of jobs are only declared here; `job` gives each its body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Literal, Unpack

from xentcli.api.calling import Result, failures_with_keywords, full_signature, job, log_warnings
from xentcli.api.shared import JobKeywords, RowKeywords, ScoreKeywords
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
    **shared: Unpack[RowKeywords],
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
    **shared: Unpack[ScoreKeywords],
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

    Returns:
        The outputs, and `loss_mean`, `loss_sum`, `weight_sum`, `loss_stderr`, `stderr_unit`, `rows`,
        `classes`, `ignored`, `nonfinite` and `worst`; with sparse labels also `perplexity` and `accuracy`.

    >>> result = loss([[20.0, 0.0]], [0], backprop=True)
    >>> f"{result.loss_mean:.7e}", result.backprop.shape
    ('2.0611536e-09', (1, 2))
    """


@job
def compare(
    reference: Tensor,
    candidate: Tensor,
    *candidates: Tensor,
    output: Destination | None = None,
    labels: Tensor | None = None,
    backprop: Destination | None = None,
    divergence: Literal["kl", "reverse-kl", "js", "tv"] = "kl",
    beta: float = 0.5,
    reference_indices: Tensor | None = None,
    tail: Literal["bucket", "renormalise"] = "bucket",
    write: Mapping[str, Destination] | None = None,
    reference_head: Tensor | None = None,
    candidate_head: Tensor | Sequence[Tensor] | None = None,
    **shared: Unpack[ScoreKeywords],
) -> None:
    """A divergence for each row: by default KL(reference || candidate), sum_c p_c * log(p_c / q_c).

    Args:
        reference, candidate: logits of shape (..., C), whose softmaxes are p and q.
        candidates: more of them, up to 64 in all. Of the outputs, only `plot` is then written.
        output: each row's divergence (...).
        labels: a class for each row (...), to report both perplexities.
        backprop: the gradient with respect to the candidate, in its shape and dtype.
        divergence: "reverse-kl" is KL(q || p), "js" Jensen-Shannon's, and "tv" the total variation.
        beta: with "js", the weight of p in the mixture of p and q.
        reference_indices: classes (..., K), padded with -1, whose log-probabilities `reference` holds.
        tail: with those, "bucket" takes all other classes as one, and "renormalise" leaves them out.
        write: more outputs by name, as in {"sequence_sum": True}: "delta_p" (...), and along the last
            axis of the rows "sequence_sum", "sequence_rows" and "sequence_matches".
        reference_head: as `head`, for the reference alone.
        candidate_head: as `head`, for the candidates alone: one for all, or a list with one for each.

    Returns:
        The outputs, and `kl_mean`, `kl_stderr`, `kl_median`, `kl_p90`, `kl_p99`, `kl_p999`, `kl_max`,
        `top1_agreement`, `top1_agreement_stderr`, `stderr_unit`, `rows`, `classes`, `ignored`,
        `nonfinite` and `worst`.
        Another divergence has `reverse_kl`, `js` or `tv` in place of `kl`.
        With labels also `reference_perplexity`, `candidate_perplexity`, `perplexity_ratio`,
        `perplexity_ratio_stderr`, `delta_p_mean` and `delta_p_rms`; with a top k, `covered_mass`.
        With several candidates, `candidates` lists these for each, with its `name`, its `difference`
        from the best one's mean, and `difference_stderr`.

    >>> compare([[2.0, 3.0]], [[2.0, 3.0]]).kl_mean
    0.0
    """


@job
def fit(
    features: Tensor,
    labels: Tensor,
    *,
    output: Destination | None = None,
    l2: float | Sequence[float] | str = 1.0,
    no_bias: bool = False,
    validation_features: Tensor | None = None,
    validation_labels: Tensor | None = None,
    max_passes: int | None = None,
    classes: int | None = None,
    shift: bool = False,
    mask: Tensor | None = None,
    label_mask: Tensor | None = None,
    ignore_index: int = -100,
    class_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    missing: Literal["fill", "skip"] | None = None,
    plot: Path | None = None,
    **shared: Unpack[JobKeywords],
) -> None:
    """The linear head that minimises sum(loss) + l2 / 2 * sum(weight^2), to a relative 1e-4.

    Args:
        features: floats of shape (..., D).
        labels: a class for each row (...), or a distribution for each (..., C).
        output: required. The head's `weight` (C, D) and `bias` (C,), in a safetensors file or a Zarr
            group; or with True, in a dict.
        l2: scikit-learn's 1 / C. Of several, the one of best validation accuracy is kept.
        no_bias: keep the bias at 0.
        validation_features, validation_labels: other rows on which to score the head.
        max_passes: read the features at most so often for each `l2`, converged or not.
        classes: C. By default, the largest label plus 1.
        shift, mask, label_mask, ignore_index, class_weights, sample_weights, label_smoothing: as in `loss`.
        missing: for absent chunks of features, "fill" or "skip".
        plot: draw the objective by pass, and a sweep's validation figures, as PNG, SVG or PDF.

    Returns:
        The output, and `rows`, `classes`, `features`, `l2`, `objective`, `loss_mean`, `accuracy`,
        `passes`, `converged`, `validation_loss_mean` and `validation_accuracy`. `sweep` lists these for
        each `l2`.

    >>> result = fit([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1], output=True)
    >>> result.accuracy, result.output["weight"].shape
    (1.0, (2, 1))
    """


@job
def update(
    params: Tensor,
    update: Tensor,
    *,
    op: Literal["assign", "add", "sub", "lerp"] | None = None,
    output: Destination | None = None,
    in_place: bool = False,
    scale: float = 1.0,
    exclude: str | Sequence[str] = (),
    strip_prefix: str | Sequence[str] = (),
    **shared: Unpack[JobKeywords],
) -> None:
    """New params, for two arrays of one shape or for two checkpoints, member by member.

    Args:
        params, update: arrays or checkpoints.
        op: required. With S the scale, "assign" is S * update, "add" and "sub" are
            params ± S * update, and "lerp" is params + S * (update - params).
        output: the new params, in the shape and dtype of the old.
        in_place: replace `params` in one step, in place of `output`.
        scale: S. "lerp" requires it.
        exclude: patterns of the names of members to keep unchanged.
        strip_prefix: match members' names without these prefixes.

    Returns:
        The output, the numbers of `tensors` and `elements` updated, and the names of those `kept`.

    >>> update([1.0, 2.0], [10.0, 10.0], op="sub", scale=0.5, output=True).output
    array([-4., -3.])
    """


@job
def merge(
    inputs: Sequence[Tensor] | str | PathLike[str],
    *,
    output: Destination | None = None,
    weights: Sequence[float] | str | None = None,
    base: Tensor | None = None,
    exclude: str | Sequence[str] = (),
    strip_prefix: str | Sequence[str] = (),
    **shared: Unpack[JobKeywords],
) -> None:
    """The weighted sum of arrays of one shape, or of checkpoints member by member, rounded once.

        sum_i w_i * x_i        or, with a base,        base + sum_i w_i * (x_i - base)

    Args:
        inputs: the x_i, up to 1000 arrays or checkpoints. A pattern gives one for each match, in
            natural order.
        output: required. It has the shapes, dtypes, layout and other files of the base, or else of
            the first input.
        weights: the w_i. By default each is 1 / N, which gives the mean.
        base: the checkpoint from which the inputs were trained.
        exclude: patterns of the names of members to keep as they are in the base or the first input.
        strip_prefix: match members' names without these prefixes.

    Returns:
        The output, the numbers of `tensors` and `elements` merged, the names of those `kept`, and
        the lists `inputs` and `weights`.

    >>> merge([[1.0, 2.0], [3.0, 6.0], [5.0, 1.0]], output=True).output
    array([3., 3.])
    >>> merge([[2.0, 1.0], [1.0, 5.0]], base=[1.0, 1.0], weights=[1, 0.5], output=True).output
    array([2., 3.])
    """


@full_signature
def run(config: Path, **shared: Unpack[JobKeywords]) -> Result:
    """Runs the steps of a TOML or YAML file in order. Options that are given override the file's.

    The result's `steps` lists each step's summary.

        result = xentcli.run("nightly.toml", resume=True, overwrite=True)
        result.steps[0]["perplexity"]
    """
    from xentcli.ops.config import read_config
    from xentcli.ops.progress import logged_if_asked
    from xentcli.ops.run import Run

    with failures_with_keywords([config]):
        parsed = read_config(config, dict(shared))
        with logged_if_asked(parsed.options) as progress:
            run = Run(parsed, progress)
            try:
                return Result(**run.perform())
            finally:
                log_warnings({"steps": run.summaries}, [config])
