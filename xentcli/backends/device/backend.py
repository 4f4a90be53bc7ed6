"""The backend protocol on any device."""

from collections.abc import Sequence

from xentcli.backends.device import exact_sums
from xentcli.backends.device.adapter import Device
from xentcli.backends.device.memory import DeviceMemory
from xentcli.backends.device.row_steps import apply_on_device
from xentcli.backends.device.rows import DeviceRows, row_bytes
from xentcli.backends.device.update import sum_terms
from xentcli.backends.exact_sums import Key
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals
from xentcli.backends.row_steps import RowStep
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.dtypes import FLOAT32, Array
from xentcli.placement import on_device


class DeviceBackend(Backend):
    def __init__(self, device: Device) -> None:
        self._device, self._channels = device, DeviceMemory(device)
        self.device, self.memory = device.name, self._channels

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        if not self._device.shares_host_memory:
            # Without float64, labels and weights are narrowed on the host.
            return 0 if self._device.has_float64 else rows * (width + math.listed + 2) * FLOAT32.itemsize
        return rows * row_bytes(math, width) + (
            0 if math.class_weights is None else math.class_weights.nbytes
        )

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.device import DeviceMultiplier

        return DeviceMultiplier(self._channels, factors)

    def apply_step(self, step: RowStep, values: Array, live: Array, out: Array) -> None:
        apply_on_device(self._channels, step, values, out)

    def tiled(self, math: RowMath, rows: Rows) -> TiledRows:
        return DeviceRows(self._channels, math, rows)

    def whole(self, math: RowMath, rows: Rows, tile: Tile) -> Totals:
        return DeviceRows(self._channels, math, rows).whole(tile)

    def update(self, terms: Terms, output: Array) -> UpdateCounts:
        return sum_terms(self._channels, terms, output)

    def sum_by_key(self, keys: Sequence[Key], values: Array | None) -> Array:
        arrays = (values, *(key.array for key in keys))
        if self._device.has_float64 and any(map(on_device, arrays)):
            return exact_sums.sum_by_key(self._channels, keys, values)
        return super().sum_by_key(keys, values)
