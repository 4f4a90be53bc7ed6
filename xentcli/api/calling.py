"""From a call of a public function to a job, and from its summary to a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec

from xentcli.errors import XentError

P = ParamSpec("P")


def _common_doc() -> None:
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


class Result(SimpleNamespace):
    """The summary's keys as attributes, and each output under its option's name."""


@contextmanager
def failures_with_keywords() -> Iterator[None]:
    try:
        yield
    except XentError as error:
        from xentcli.options.keywords import with_keywords

        error.args = (with_keywords(str(error)),)
        error.__notes__ = [with_keywords(note) for note in getattr(error, "__notes__", [])]
        raise


def log_warnings(summary: dict[str, Any]) -> None:
    """Those of a job or a run. Also respells them in the summary."""
    jobs = summary.get("steps", [summary])
    if any(job["warnings"] for job in jobs):
        import logging

        from xentcli.ops.wording import warnings_of
        from xentcli.options.keywords import with_keywords

        for job in jobs:
            job["warnings"] = [with_keywords(warning) for warning in job["warnings"]]
        for warning in warnings_of(summary):
            logging.getLogger("xentcli").warning("%s", warning)


def job(declaration: Callable[P, None]) -> Callable[P, Result]:
    """Turns a signature and its docstring into the function that runs the command of that name.

    Only the arguments that the caller gave are passed on, so the defaults are the command's own.
    """
    code = declaration.__code__
    by_position = code.co_varnames[: code.co_argcount]

    @wraps(declaration)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        from xentcli.ops.perform import check_thresholds, perform
        from xentcli.ops.progress import logged_if_asked
        from xentcli.ops.table import parse_options

        # The declaration has no body: calling it raises TypeError for missing or surplus tensors.
        declaration(*arguments, **{k: v for k, v in keywords.items() if k in by_position})  # type: ignore[arg-type]
        with failures_with_keywords():
            options = parse_options(call.__name__, dict(zip(by_position, arguments, strict=False)) | keywords)
            with logged_if_asked(options) as progress:
                summary, outputs = perform(options, progress)
            log_warnings(summary)
            check_thresholds(options, summary)
        return Result(**summary | outputs)

    call.__doc__ = f"{declaration.__doc__}\n{_common_doc.__doc__}"
    call.__annotations__["return"] = "Result"
    return call
