"""The Python form of `xent run`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from xentcli.api.calling import Result, failures_with_keywords, log_warnings
from xentcli.tensors import Path

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def run(
    config: Path,
    *,
    dtype: DTypeLike | None = None,
    backend: Literal["cpu", "numpy", "cuda", "sycl"] | None = None,
    device: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    chunks: str | Sequence[int] | None = None,
    compression: Literal["none", "zstd", "lz4"] | None = None,
    zarr_format: Literal[2, 3] | None = None,
    overwrite: bool | None = None,
    resume: bool | None = None,
    strict: bool | None = None,
    as_given: bool | None = None,
    dry_run: bool | None = None,
    fail_if: str | Sequence[str] | None = None,
    scheduler: str | None = None,
    progress_every: float | None = None,
    **others: object,
) -> Result:
    """Runs the steps of a TOML or YAML file in order. Options that are given override the file's.

    `help(xentcli.loss)` explains the options. The result's `steps` lists each step's summary.

        result = xentcli.run("nightly.toml", resume=True, overwrite=True)
        result.steps[0]["perplexity"]
    """
    given = {name: value for name, value in locals().items() if name not in ("config", "others")} | others

    from xentcli.ops.progress import logged_if_asked
    from xentcli.ops.run.config import read_config
    from xentcli.ops.run.sequence import Run

    with failures_with_keywords([config]):
        parsed = read_config(config, given)
        with logged_if_asked(parsed.options) as progress:
            run = Run(parsed, progress)
            try:
                return Result(**run.perform())
            finally:
                log_warnings({"steps": run.summaries}, [config])
