"""Matrix products on the CPU: in the core (see core/product/binding.h), or in oneDNN with AMX."""

from enum import IntEnum
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xentcli.backends.cpu.rows import TYPES
from xentcli.backends.products.host import HostBand, HostMultiplier
from xentcli.backends.products.protocol import BandProducts, Factors, HeadReader, HiddenRows, Span, Take
from xentcli.dtypes import BFLOAT16, BYTE, FLOAT32, FLOAT64, Array

if TYPE_CHECKING:
    from xentcli.backends.products.onednn import OneDnn

# A tile's width is a multiple of the kernel's block, and small enough to stay in the last-level cache.
WIDTH_STEP, MOST_WIDTH, TILE_ELEMENTS = 192, 960, 1 << 21
# A head with up to this many classes is a single tile, which the row kernels take in one step.
MOST_WHOLE = 1024
# With fewer classes, the search for extreme rows takes longer than bfloat16 instructions save.
LEAST_BFLOAT16_CLASSES = 256
ONEDNN_ROWS = 512
# The bits of 2**60 in bfloat16.
HUGE = (127 + 60) << 7


class Multiplication(IntEnum):
    """Must match the enum in core/product/call.h."""

    WIDENED, PAIRS, PAIRS_IN_SOFTWARE = range(3)


class Matrix(NamedTuple):
    array: Array
    # The indices of the rows to use; None for all.
    picks: Array | None = None
    transposed: bool = False

    def argument(self) -> tuple[object, ...]:
        return self.array, TYPES[self.array.dtype], self.array.shape, self.picks, self.transposed


class CoreMultiplier(HostMultiplier):
    def __init__(
        self, core: ModuleType, build: int, factors: Factors, narrow: "Multiplication | OneDnn | None" = None
    ) -> None:
        """`narrow` is the method, if any, that multiplies bfloat16 factors without widening them."""
        fitting = max(WIDTH_STEP, TILE_ELEMENTS // factors.features // WIDTH_STEP * WIDTH_STEP)
        is_whole = factors.classes <= min(MOST_WHOLE, fitting)
        super().__init__(factors, factors.real, MOST_WHOLE if is_whole else min(MOST_WIDTH, fitting))
        self.core, self.build, self.narrow = core, build, narrow
        sizes: tuple[int, int] = core.product_scratch_bytes()
        self.scratch_bytes, self.packed_left_bytes = sizes

    def host_bytes(self, rows: int) -> int:
        features, cost = self.factors.features, super().host_bytes(rows) + self.scratch_bytes
        cost += self.packed_left_bytes * self.factors.backward
        if self.narrow is not None:
            cost += rows * features * BFLOAT16.itemsize
        if not isinstance(self.narrow, Multiplication | None):
            cost += (ONEDNN_ROWS + self.width) * (features + self.width) * FLOAT32.itemsize
        return cost

    def new_band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> BandProducts:
        return _CoreBand(self, hidden, head, take)


def core_multiplier(core: ModuleType, build: int, instruction_set: str, factors: Factors) -> CoreMultiplier:
    """Chooses the fastest instructions for these factors."""
    is_bfloat16 = factors.hidden_dtype == factors.head_dtype == BFLOAT16 and factors.real == FLOAT32
    may_gain = is_bfloat16 and instruction_set == "avx512" and factors.classes >= LEAST_BFLOAT16_CLASSES
    instructions = core.bfloat16_instructions() if may_gain else None
    if instructions == "amx":
        # Such processors have AVX-512 BF16 too, but are reported to run it slower than float32.
        from xentcli.backends.products.onednn import open_onednn

        return CoreMultiplier(core, build, factors, open_onednn())
    lie_in_pairs = not factors.transposed and factors.features % 2 == 0
    return CoreMultiplier(
        core, build, factors, Multiplication.PAIRS if instructions and lie_in_pairs else None
    )


class _CoreBand(HostBand):
    def __init__(self, multiplier: CoreMultiplier, hidden: HiddenRows, head: HeadReader, take: Take) -> None:
        super().__init__(multiplier, hidden, head, take)
        self._multiplier = multiplier
        self._widened_rows, self._narrow_rows = self.live, self.live[:0]
        if multiplier.narrow is not None:
            is_extreme = _are_extreme(self.hidden)[self.live]
            self._widened_rows, self._narrow_rows = self.live[is_extreme], self.live[~is_extreme]

    def fill_logits(self, weights: Array, bias: Array | None, tile: Array) -> None:
        narrow, by_class = self._multiplier.narrow, not self.factors.transposed
        start = None if bias is None else Matrix(bias[None])
        if len(rows := self._widened_rows):
            self._multiply(
                Matrix(self.hidden, rows), Matrix(weights, None, by_class), Matrix(tile, rows), start
            )
        if narrow is None or not len(rows := self._narrow_rows):
            return
        if isinstance(narrow, Multiplication):
            left, right = Matrix(self.hidden.view(FLOAT32), rows), Matrix(weights.view(FLOAT32), None, True)
            self._multiply(left, right, Matrix(tile, rows), start, narrow)
        else:
            self._fill_by_onednn(narrow, weights.T if by_class else weights, bias, tile)

    def apply_slope(self, gradient: Array, capped: Array | None) -> None:
        call = self.factors.scale, self.factors.cap, gradient.size, self.dtype == FLOAT64, gradient, capped
        self._multiplier.core.apply_slope(self._multiplier.build, call)

    def add_gradient(self, of_sums: Array, weights: Array) -> None:
        right, out = Matrix(weights, None, self.factors.transposed), Matrix(self.gradient(), self.live)
        self._multiply(Matrix(of_sums, self.live), right, out, is_gradient=True)

    def add_head_gradient(self, span: Span, weight: Array | None, bias: Array | None) -> None:
        left = Matrix(self.gradient_of_sums(span), self.live, True)
        if weight is not None:
            self._multiply(left, Matrix(self.hidden, self.live), Matrix(weight), is_gradient=True)
        if bias is not None:
            ones = np.ones((len(self.live), 1), self.dtype)
            self._multiply(left, Matrix(ones), Matrix(bias[:, None]), is_gradient=True)

    def _fill_by_onednn(self, onednn: "OneDnn", right: Array, bias: Array | None, tile: Array) -> None:
        """Pads every product to one shape, since the shape decides the order of oneDNN's sums."""
        size = min(ONEDNN_ROWS, self.factors.rows)
        left = self.take("gathered", (size, self.factors.features), BFLOAT16)
        sums = self.take("gathered sums", (size, tile.shape[1]), FLOAT32)
        for first in range(0, len(self._narrow_rows), size):
            rows = self._narrow_rows[first : first + size]
            np.take(self.hidden, np.resize(rows, size), axis=0, out=left, mode="clip")
            onednn.multiply(left, right, sums)
            tile[rows] = self.finished(sums[: len(rows)], bias)

    def _multiply(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        bias: Matrix | None = None,
        multiplication: Multiplication = Multiplication.WIDENED,
        is_gradient: bool = False,
    ) -> None:
        multiplier, steps = self._multiplier, (self.factors.scale, self.factors.cap)
        scratch = self.take(
            "packed", (multiplier.scratch_bytes + multiplier.packed_left_bytes * left.transposed,), BYTE
        )
        matrices = [each and each.argument() for each in (left, right, out, bias)]
        multiplier.core.multiply(multiplier.build, (multiplication, is_gradient, *steps, *matrices, scratch))


def _are_extreme(hidden: Array) -> Array:
    """Marks the rows to multiply in float32, because bfloat16 instructions treat subnormal values as 0.

    Such a row has a subnormal value, or one so large that its product with a subnormal weight could count.
    """
    sizes = hidden.view(np.uint16) & 0x7FFF
    huge = sizes.max(axis=1) >= HUGE
    sizes -= 1  # 0 wraps round, so that it does not count as subnormal
    return huge | (sizes.min(axis=1) < 0x7F)
