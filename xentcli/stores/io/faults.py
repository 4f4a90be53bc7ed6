"""Surviving a mapped file that is cut short, or whose storage fails, while it is being read.

The kernel reports either as SIGBUS, in the middle of whatever compiled code touched the page. That
would end the process, a Python caller's too. The core's handler puts zeros in place of the mapping, so
that the code can run to its end, and notes the fault; `failing_on_faults` then throws its result away.
"""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from xentcli.dtypes import BYTE, Array
from xentcli.errors import XentError

# The names of the files that have faulted. A job has a list of its own, so that it fails no other job in
# the process. Files that were mapped outside any job, as on a Dask worker, fail all that is under way.
_outside_jobs: list[str] = []
job_faults = ContextVar("job_faults", default=_outside_jobs)
_guards: dict["weakref.ref[mmap.mmap]", object] = {}


@cache
def _core() -> Any:
    try:
        return import_module("xentcli.backends.cpu._core")
    except ImportError:
        return None


def map_file(
    descriptor: int, offset: int, size: int, access: int, name: str, faults: list[str]
) -> Array | None:
    """The bytes, mapped for as long as the array lives. A fault in them adds `name` to `faults`.

    None if they cannot be mapped, for any reason: a copy then works, or says what is wrong.
    """
    if (core := _core()) is None:
        return None
    skip = offset % mmap.ALLOCATIONGRANULARITY
    try:
        # No MAP_POPULATE: it would hold the GIL, and the kernel's own faults cost no more.
        pages = mmap.mmap(descriptor, skip + size, access=access, offset=offset - skip)
        data = np.ndarray(size, BYTE, pages, skip)
        guard = core.guard_mapping(data.ctypes.data - skip, skip + size, faults, name)
    except (OSError, ValueError):
        return None
    _guards[weakref.ref(pages, _guards.pop)] = guard
    return data


def _faulted_since(before: int) -> list[str]:
    if _guards:
        _core().note_faults()
    own = job_faults.get()
    return _outside_jobs[before:] + ([] if own is _outside_jobs else own)


@contextmanager
def failing_on_faults(new_job: bool = False) -> Iterator[None]:
    """Raises if a mapping has faulted meanwhile, in place of any error that its zeros caused."""
    before, token = len(_outside_jobs), job_faults.set([] if new_job else job_faults.get())
    try:
        try:
            yield
        except Exception:
            if not _faulted_since(before):
                raise
        if names := _faulted_since(before):
            raise XentError(f"{names[0]} was cut short or could not be read; check it and its storage")
    finally:
        job_faults.reset(token)
