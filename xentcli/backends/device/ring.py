"""Large copies between the host and a CUDA device, by way of a few pieces of pinned memory.

Only pinned memory crosses the bus at full speed, but pinning is much slower than copying. So each device
has one small ring of pieces, and threads refill some while others are on their way.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from xentcli.dtypes import BYTE, Array

PIECE_BYTES = 4 << 20
# More than there are channels, since each may hold one piece while it waits for another.
PIECES = 24
# A driver passes smaller copies through pinned memory of its own as quickly.
LEAST_BYTES = 256 << 10


@dataclass(slots=True)
class _Piece:
    bytes: Array
    # The event that marks the end of the last copy to or from the device.
    copied: Any = None


class Ring:
    """Copies flat byte arrays. `cuda` is the module `cupy.cuda`, and streams are CuPy's."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._unmade = cuda, PIECES
        # The oldest piece comes first, since its copy is the likeliest to be done.
        self._returned: deque[_Piece] = deque()
        self._changed = threading.Condition()

    def _take(self) -> _Piece:
        """Pins a new piece only when no other is ready, so that a small job pins few."""
        with self._changed:
            self._changed.wait_for(lambda: self._returned or self._unmade)
            oldest = self._returned[0] if self._returned else None
            if oldest and (not self._unmade or oldest.copied is None or oldest.copied.done):
                self._returned.popleft()
            else:
                oldest, self._unmade = None, self._unmade - 1
        if oldest is None:
            try:
                pinned = self._cuda.PinnedMemory(PIECE_BYTES, self._cuda.runtime.hostAllocPortable)
                return _Piece(np.frombuffer(self._cuda.PinnedMemoryPointer(pinned, 0), BYTE, PIECE_BYTES))
            except BaseException:
                self._unmade += 1
                raise
        if oldest.copied is not None:
            oldest.copied.synchronize()
        return oldest

    def _give_back(self, piece: _Piece) -> None:
        with self._changed:
            self._returned.append(piece)
            self._changed.notify()

    def _copy(self, stream: Any, piece: _Piece, target: int, source: int, nbytes: int, kind: int) -> None:
        self._cuda.runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
        piece.copied = stream.record(self._cuda.Event(disable_timing=True))

    def upload(self, stream: Any, address: int, source: Array) -> None:
        kind = self._cuda.runtime.memcpyHostToDevice
        for start in range(0, len(source), PIECE_BYTES):
            part, piece = source[start : start + PIECE_BYTES], self._take()
            try:
                piece.bytes[: len(part)] = part
                self._copy(stream, piece, address + start, piece.bytes.ctypes.data, len(part), kind)
            finally:
                self._give_back(piece)

    def download(self, stream: Any, target: Array, address: int) -> None:
        """Empties one piece while the next arrives."""
        kind = self._cuda.runtime.memcpyDeviceToHost
        arriving: deque[tuple[_Piece, Array]] = deque()

        def empty_oldest() -> None:
            piece, part = arriving[0]
            piece.copied.synchronize()
            part[...] = piece.bytes[: len(part)]
            self._give_back(arriving.popleft()[0])

        try:
            for start in range(0, len(target), PIECE_BYTES):
                part, piece = target[start : start + PIECE_BYTES], self._take()
                arriving.append((piece, part))
                self._copy(stream, piece, piece.bytes.ctypes.data, address + start, len(part), kind)
                if len(arriving) > 1:
                    empty_oldest()
            empty_oldest()
        finally:
            for piece, _ in arriving:
                self._give_back(piece)
