"""The Python forms of the commands that work on checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Literal

from xentcli.api.calling import job
from xentcli.tensors import Destination, Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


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
