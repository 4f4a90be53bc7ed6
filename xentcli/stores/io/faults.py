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

# The names of the files that have faulted. Each job has its own list, so that a fault fails no other job. A
# fault in a file mapped outside any job, as on a Dask worker, fails all work under way.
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
    """Maps the bytes for as long as the array lives. A fault in them adds `name` to `faults`.

    Returns None on any failure: the caller's ordinary read or write then works, or says what is wrong.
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
