"""The backend protocol on any device, with the launches of row_steps.h and sum_by_key.h."""

from collections.abc import Sequence

import numpy as np

from xentcli.backends import exact_sums
from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.memory import DeviceMemory
from xentcli.backends.device.program import program
from xentcli.backends.device.rows import DeviceRows, row_bytes
from xentcli.backends.device.update import sum_terms
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals
from xentcli.backends.row_steps import ACTIVATIONS, Norm, RowStep
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.device_array import on_device
from xentcli.dtypes import FLOAT32, FLOAT64, Array

STEP_THREADS, STEPS = 256, (*ACTIVATIONS, "rms_norm", "layer_norm")
ROW_STEPS = program("row_steps", FLOAT32, **{name.upper(): code for code, name in enumerate(STEPS)})

TABLE_LAYOUT = ("COUNT", "PLUS_INFINITIES", "MINUS_INFINITIES", "FIRST_DIGIT", "LOWEST_EXPONENT")
SUM_BY_KEY = program("sum_by_key", FLOAT32, **{name: getattr(exact_sums, name) for name in TABLE_LAYOUT})
# These are enough to fill a large GPU.
SUM_THREADS, SUM_GROUPS = 512, 512
# With more rows, a group's sum of 16-bit amounts could overflow.
MOST_ROWS_IN_GROUP, LEAST_ROWS_IN_GROUP = 1 << 15, 1 << 12
# The shared memory for a group's private copies of the table, and the most copies.
SHARED_BYTES, MOST_COPIES = 48 << 10, 32


class DeviceBackend(Backend):
    memory: DeviceMemory

    def __init__(self, device: Device) -> None:
        self._device, self.device, self.memory = device, device.name, DeviceMemory(device)

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        if not self._device.shares_host_memory:
            # Without float64, labels and weights are narrowed on the host.
            return 0 if self._device.has_float64 else rows * (width + math.listed + 2) * FLOAT32.itemsize
        return rows * row_bytes(math, width) + getattr(math.class_weights, "nbytes", 0)

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.device import DeviceMultiplier

        return DeviceMultiplier(self.memory, factors)

    def apply_step(self, step: RowStep, values: Array, live: Array, out: Array) -> None:
        widest, constants = FLOAT64 if self._device.has_float64 else FLOAT32, None
        if isinstance(step, Norm):
            constants = np.concatenate([step.weight, step.bias, [step.epsilon]]).astype(widest)
            step = "layer_norm" if step.centred else "rms_norm"
        threads = min(STEP_THREADS, self._device.max_threads)
        grid, arrays = Launch(len(out), threads, threads * widest.itemsize), {"target": out, "source": values}
        self.memory.run(
            ROW_STEPS, grid, **arrays, constants=constants, width=out.shape[1], function=STEPS.index(step)
        )

    def tiled(self, math: RowMath, per_row: Rows) -> TiledRows:
        return DeviceRows(self.memory, math, per_row)

    def whole(self, math: RowMath, per_row: Rows, tile: Tile) -> Totals:
        return DeviceRows(self.memory, math, per_row).whole(tile)

    def update(self, terms: Terms, output: Array) -> UpdateCounts:
        return sum_terms(self.memory, terms, output)

    def sum_by_key(self, keys: Sequence[exact_sums.Key], values: Array | None) -> Array:
        """Sums on the device if the arrays are there, so that only a small table travels to the host."""
        device, arrays = self._device, [a for a in (values, *(key.array for key in keys)) if a is not None]
        if not (device.has_float64 and any(map(on_device, arrays))):
            return super().sum_by_key(keys, values)
        table, rows = exact_sums.new_table(keys, values), len(arrays[0])
        call = SUM_BY_KEY.new_call(rows=rows, columns=table.shape[1], major_count=1, minor_count=1)
        call.slots = call.columns + max(0, call.columns - exact_sums.FIRST_DIGIT)
        copy_bytes = 4 * len(table) * call.slots
        call.copies = min(MOST_COPIES, min(SHARED_BYTES, device.max_shared_bytes) // copy_bytes)
        call.rows_in_group = min(MOST_ROWS_IN_GROUP, max(LEAST_ROWS_IN_GROUP, rows // SUM_GROUPS))
        groups, threads = -(-rows // call.rows_in_group), min(SUM_THREADS, device.max_threads)
        with self.memory.lend() as work:
            for name, (array, size) in zip(("major", "minor"), keys, strict=False):
                work.fill(call, **{name: array, f"{name}_count": size})
            work.fill(call, values=values, table=work.output("table", table))
            work.queue.clear(call.table, table.nbytes)
            work.run(SUM_BY_KEY, Launch(groups, threads, call.copies * copy_bytes), call)
            work.receive()
        return table
