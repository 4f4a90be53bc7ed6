"""Surviving a mapped file that is cut short, or whose storage fails, while it is being read.

The kernel reports either as SIGBUS, in the middle of whatever compiled code touched the page. That
would end the process, a Python caller's too. The handler here puts zeros in place of the mapping, so
that the code can run to its end, and notes the fault; `failing_on_faults` then throws its result away.

Python's own signal handlers run too late for this, so it is a ctypes callback. That is sound because
the signal comes only from an access in a copying or computing loop, which holds no lock of the interpreter's.
"""

import ctypes
import mmap
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xentcli.errors import XentError
from xentcli.stores.io.filesystems import libc

MAP_FIXED = 0x10
# From <signal.h>: the flag, the words of a sigset_t, and the offset of si_addr in a siginfo_t.
SA_SIGINFO, SIGSET_WORDS, ADDRESS_OFFSET = (0x40, 1, 24) if sys.platform == "darwin" else (4, 32, 16)


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint32 * SIGSET_WORDS),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Mapping(NamedTuple):
    address: int
    size: int
    name: str
    # Where its name is noted if it faults.
    faults: list[str]


_guarded: dict["weakref.ref[mmap.mmap]", _Mapping] = {}
# The name of each file that has faulted in this process.
_faulted: list[str] = []
_previous_action = _SigAction()
_installed = threading.Event()
_installing = threading.Lock()


def _on_bus_error(number: int, details: int, context: int) -> None:
    address = ctypes.c_size_t.from_address(details + ADDRESS_OFFSET).value
    for start, size, name, faults in list(_guarded.values()):
        if start <= address < start + size:
            faults.append(name)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            place = ctypes.c_void_p(start), ctypes.c_size_t(size)
            if libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_int64(0)) != -1:
                return
    # Not ours, so it takes the course that it would have taken.
    libc.sigaction(number, ctypes.byref(_previous_action), None)
    _installed.clear()
    signal.raise_signal(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(_on_bus_error)


def guard(pages: mmap.mmap, address: int, name: str, faults: list[str] = _faulted) -> None:
    """For as long as the mapping, which starts at that address, lives.

    A caller who deals with its faults itself gives a list of its own for them.
    """
    with _installing:
        if not _installed.is_set():
            action = _SigAction(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=SA_SIGINFO)
            libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous_action))
            _installed.set()
    _guarded[weakref.ref(pages, _guarded.pop)] = _Mapping(address, len(pages), name, faults)


@contextmanager
def failing_on_faults() -> Iterator[None]:
    """Raises if a mapping has faulted meanwhile, in place of any error that its zeros caused."""
    before = len(_faulted)
    try:
        yield
    except Exception:
        if len(_faulted) == before:
            raise
    if len(_faulted) > before:
        raise XentError(f"{_faulted[before]} was cut short or could not be read; check it and its storage")
