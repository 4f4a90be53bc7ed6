"""The keywords that several functions take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

from xentcli.tensors import Destination, Path, Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class JobKeywords(TypedDict, total=False):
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
