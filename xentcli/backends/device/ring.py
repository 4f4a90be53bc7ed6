"""Large copies between the host and a device, by way of a few pieces of pinned memory.

Only pinned memory crosses the bus at full speed, but pinning is much slower than copying. So each device
has one small ring of pieces, and threads refill some while others are on their way.
"""

import threading
from collections import deque
from dataclasses import dataclass

from xentcli.backends.device.adapter import Device, Mark, Queue
from xentcli.dtypes import BYTE, Array

PIECE_BYTES = 4 << 20
# More than there are channels, since each may hold one piece while it waits for another.
PIECES = 24
# A driver passes smaller copies through pinned memory of its own as quickly.
LEAST_BYTES = 256 << 10


@dataclass(slots=True)
class _Piece:
    bytes: Array
    # After the last copy to or from the device.
    copied: Mark | None = None


class Ring:
    def __init__(self, device: Device) -> None:
        self._device, self._unmade = device, PIECES
        # Oldest first, which is the likeliest to have arrived.
        self._returned: deque[_Piece] = deque()
        self._changed = threading.Condition()

    def _needed_for(self, array: Array) -> bool:
        return bool(array.nbytes >= LEAST_BYTES) and not self._device.shares_host_memory

    def _take(self) -> _Piece:
        """A piece is pinned only when no other is ready, so a small job pins few."""
        with self._changed:
            self._changed.wait_for(lambda: self._returned or self._unmade)
            oldest = self._returned[0] if self._returned else None
            if oldest and (not self._unmade or oldest.copied is None or oldest.copied.done):
                self._returned.popleft()
            else:
                oldest, self._unmade = None, self._unmade - 1
        if oldest is None:
            try:
                return _Piece(self._device.allocate_pinned(PIECE_BYTES))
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

    def upload(self, queue: Queue, address: int, source: Array) -> None:
        if not self._needed_for(source):
            return queue.upload(address, source)
        data = source.reshape(-1).view(BYTE)
        for start in range(0, len(data), PIECE_BYTES):
            part, piece = data[start : start + PIECE_BYTES], self._take()
            try:
                pinned = piece.bytes[: len(part)]
                pinned[...] = part
                queue.upload(address + start, pinned)
            finally:
                piece.copied = queue.mark()
                self._give_back(piece)

    def download(self, queue: Queue, target: Array, address: int) -> None:
        """One piece is emptied while the next arrives."""
        if not self._needed_for(target):
            return queue.download(target, address)
        data = target.reshape(-1).view(BYTE)
        arriving: deque[tuple[_Piece, Mark, Array]] = deque()

        def empty_oldest() -> None:
            piece, arrived, part = arriving[0]
            arrived.synchronize()
            part[...] = piece.bytes[: len(part)]
            self._give_back(arriving.popleft()[0])

        try:
            for start in range(0, len(data), PIECE_BYTES):
                part, piece = data[start : start + PIECE_BYTES], self._take()
                queue.download(piece.bytes[: len(part)], address + start)
                piece.copied = queue.mark()
                arriving.append((piece, piece.copied, part))
                if len(arriving) > 1:
                    empty_oldest()
            empty_oldest()
        finally:
            for piece, _, _ in arriving:
                self._give_back(piece)
