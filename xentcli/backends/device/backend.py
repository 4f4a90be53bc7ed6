"""The backend protocol on any device, with the launch of row_steps.h."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xentcli.backends.device import exact_sums
from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.memory import DeviceMemory
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.backends.device.rows import DeviceRows, row_bytes
from xentcli.backends.device.update import sum_terms
from xentcli.backends.exact_sums import Key
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals
from xentcli.backends.row_steps import ACTIVATIONS, Norm, RowStep
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.device_array import on_device
from xentcli.dtypes import FLOAT32, FLOAT64, Array

THREADS = 256
FUNCTIONS = (*ACTIVATIONS, "rms_norm", "layer_norm")


@dataclass(slots=True)
class StepCall:
    target: Address
    source: Address
    constants: Address  # of a norm: its weights, then its biases, then its epsilon
    width: Long
    size: Int  # of a target element
    source_size: Int
    source_kind: Int
    function: Int


_CODES = tuple((name.upper(), code) for code, name in enumerate(FUNCTIONS))
ROW_STEPS = Program("row_steps", ("numbers.h", "row_steps.h"), StepCall, _CODES)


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
        widest, constants = FLOAT64 if self._device.has_float64 else FLOAT32, None
        if isinstance(step, Norm):
            constants = np.concatenate([step.weight, step.bias, [step.epsilon]]).astype(widest)
            step = "layer_norm" if step.centred else "rms_norm"
        threads = min(THREADS, self._device.max_threads)
        with self._channels.lend() as work:
            call = StepCall(
                target=work.adopt(out),
                source=work.send(work.buffers, "states", values),
                constants=work.send(work.buffers, "norm", constants),
                width=out.shape[1],
                size=out.itemsize,
                source_size=values.itemsize,
                source_kind=ord(values.dtype.kind),
                function=FUNCTIONS.index(step),
            )
            work.run(ROW_STEPS, Launch(len(out), threads, threads * widest.itemsize), call)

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
