"""The backend protocol on any device."""

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.call import CHUNK, UPDATE_OPS, Call, type_code
from xentcli.backends.device.channel import Channels, require_float64
from xentcli.backends.device.rows import OP_OF, STATE_FIELDS, DeviceRows
from xentcli.backends.device.variants import Variant
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals, UpdateOp
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, is_float

UPDATE_THREADS = 256
UPDATE_CHUNKS_PER_THREAD = 4
# Labels, weights, three terms of the totals and two predictions, at their widest.
ROW_BYTES = 48


class DeviceBackend(Backend):
    def __init__(self, device: Device) -> None:
        self._device, self._channels = device, Channels(device)
        self.device, self.memory = device.name, self._channels

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        tiles = 2 if OP_OF[math.target] != "loss" else 3
        if not self._device.shares_host_memory:
            # Without float64, labels and weights are narrowed on the host.
            return 0 if self._device.has_float64 else rows * (width + 2) * FLOAT32.itemsize
        row_bytes = (tiles * width + STATE_FIELDS[OP_OF[math.target]]) * math.real.itemsize + ROW_BYTES
        return rows * row_bytes + (0 if math.class_weights is None else math.class_weights.nbytes)

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.device import DeviceMultiplier

        return DeviceMultiplier(self._channels, factors)

    def tiled(self, math: RowMath, rows: Rows) -> TiledRows:
        return DeviceRows(self._channels, math, rows)

    def whole(self, math: RowMath, rows: Rows, tile: Tile) -> Totals:
        return DeviceRows(self._channels, math, rows).whole(tile)

    def update(
        self, op: UpdateOp, scale: float, real: DType, params: Array | None, update: Array, output: Array
    ) -> Totals:
        threads = min(UPDATE_THREADS, self._device.max_threads)
        call = Call(rows=len(output), width=threads * UPDATE_CHUNKS_PER_THREAD * CHUNK, scale=scale)
        call.update_op = UPDATE_OPS.index(op)
        if is_float(output.dtype):
            arrays = (update if params is None else params, update, output)
            if any(array.dtype == FLOAT64 for array in arrays):
                require_float64(self._device)
            call.params_type, call.update_type, call.output_type = map(type_code, arrays)
            variant = Variant("update_floats", real)
        else:
            call.integer_bytes = output.itemsize
            variant = Variant("update_integers", FLOAT32)
        with self._channels.lend() as work:
            # The roles of a row job, whose buffers are then reused.
            call.params = work.send(work.buffers, "logits", params)
            call.update = work.send(work.buffers, "other", update)
            call.output = work.reserve("output", output)
            work.start_totals(call)
            work.launch(variant, Launch(-(-call.rows // call.width), threads), call)
            work.receive("output", output)
            return work.totals(call, real)
