"""Reading a head tile by tile."""

from functools import partial

from xentcli.backends.products.protocol import KeptTiles, Span
from xentcli.dtypes import Array
from xentcli.engine.work import Workspace
from xentcli.ops.logits.heads.finding import Head
from xentcli.ops.rows.band import spans
from xentcli.stores.boxes import Box

# A head that is slow to read stays in memory if it takes no more than this share of --memory.
KEPT_SHARE = 1 / 3


class SharedHead:
    """A head, with the tiles of it that a process keeps for all its bands."""

    def __init__(self, option: str, head: Head, memory: int) -> None:
        self.option, self.head = option, head
        weight = head.weight
        is_costly = weight.remote or weight.chunks is not None or weight.fortran
        self.kept_bytes = weight.nbytes if is_costly and weight.nbytes <= memory * KEPT_SHARE else 0
        self.kept, self.placed = KeptTiles(), KeptTiles()

    def box(self, class_range: Span) -> Box:
        box = (class_range, (0, self.head.features))
        return box[::-1] if self.head.transposed else box

    def count(self, classes: int, step: int, role: str, space: Workspace) -> None:
        """Counts so many classes as read. To find absent chunks it reads them, `step` at a time."""
        head = self.head
        space.counts["bytes_read"] += 0 if head.bias is None else classes * head.bias.dtype.itemsize
        if head.weight.chunks is None:
            space.counts["bytes_read"] += classes * head.features * head.weight.dtype.itemsize
            return
        for box in map(self.box, spans((0, classes), step)):
            space.read(head.weight, box, self.option, box, f"{role} head")


class TileReader:
    """One thread's `HeadReader`. Every band reads the head again, so this counts no bytes."""

    def __init__(self, shared: SharedHead, role: str, space: Workspace) -> None:
        self._shared, self._head, self._space = shared, shared.head, space
        self._slot = f"{role} head"
        self.on_device, self.placed = shared.head.weight.on_device, shared.placed

    def weights(self, class_range: Span) -> Array:
        shared = self._shared
        read = partial(self._space.read, self._head.weight, shared.box(class_range), self._slot, None)
        return shared.kept.get(class_range, lambda: read().copy()) if shared.kept_bytes else read()

    def bias(self, class_range: Span) -> Array | None:
        bias = self._head.bias
        return None if bias is None else self._space.read(bias, (class_range,), f"{self._slot} bias", None)
