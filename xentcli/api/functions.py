"""The public functions. Those of jobs are only declared here; `job` gives each its body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

from xentcli.api.calling import Result, documented, failures_with_keywords, job, log_warnings
from xentcli.api.keywords import JobKeywords, RowKeywords, ScoreKeywords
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

    `logits` is (..., C), and so is `output`. With `top_k` it and `indices` are (..., K); without, `indices`
    is (...). `write={"entropy": True}` gives `result.entropy` (...).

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

    `logits` and `backprop` are (..., C). `labels` has a class for each row (...), or a distribution
    (..., C). `output`, the masks and `sample_weights` are (...), and `class_weights` is (C,).
    The result has `loss_mean`, `loss_stderr` and `rows`; with sparse labels, `perplexity` and `accuracy`.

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
    divergence: str = "kl",
    beta: float = 0.5,
    reference_indices: Tensor | None = None,
    tail: Literal["bucket", "renormalise"] = "bucket",
    write: Mapping[str, Destination] | None = None,
    reference_head: Tensor | None = None,
    candidate_head: Tensor | Sequence[Tensor] | None = None,
    **shared: Unpack[ScoreKeywords],
) -> None:
    """A divergence for each row: by default KL(reference || candidate), sum_c p_c * log(p_c / q_c).

    The inputs are logits (..., C), whose softmaxes are p and q. `output` and `labels` are (...).
    The result has `kl_mean`, `kl_stderr`, `kl_p99` and `top1_agreement`; another divergence has its own
    name in place of `kl`. Of several candidates, up to 64, `candidates` lists those figures for each.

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

    `features` is (..., D). `labels` has a class for each row (...), or a distribution (..., C).
    `output=True` gives a dict of `weight` (C, D) and `bias` (C,). `l2` is scikit-learn's 1 / C.
    The result has `objective`, `loss_mean`, `accuracy`, `passes` and `converged`.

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

    With S the scale, "assign" is S * update, "add" and "sub" are params ± S * update, and "lerp" is
    params + S * (update - params). The result's `kept` names the members that are left unchanged.

    >>> update([1.0, 2.0], [10.0, 10.0], op="sub", scale=0.5, output=True).output
    array([-4., -3.])
    """


@job
def merge(
    inputs: Sequence[Tensor] | Path,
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

    `inputs` has up to 1000 x_i, and a pattern gives one for each match. `output` is required, and has the
    shapes, dtypes, layout and other files of the base, or else of the first input.

    >>> merge([[1.0, 2.0], [3.0, 6.0], [5.0, 1.0]], output=True).output
    array([3., 3.])
    >>> merge([[2.0, 1.0], [1.0, 5.0]], base=[1.0, 1.0], weights=[1, 0.5], output=True).output
    array([2., 3.])
    """


@documented
def run(config: Path, **shared: Unpack[JobKeywords]) -> Result:
    """Runs the steps of a TOML or YAML file in order. Options that are given override the file's.

    The result's `steps` lists each step's summary, as in `run("nightly.toml").steps[0]["perplexity"]`.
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
