"""Softmax, loss and compare on a block: which arrays go to the device, and which steps run."""

from collections.abc import Iterator
from math import e, log2

import numpy as np

from xentcli.backends.device.call import TYPES, Call, Phase, type_code
from xentcli.backends.device.channel import Channel, Channels, DeviceBuffers, require_float64
from xentcli.backends.device.geometry import Traffic, deal_rows, max_launch_width
from xentcli.backends.device.top_k import TopLists
from xentcli.backends.device.variants import HOT_TYPES, Variant
from xentcli.backends.protocol import RowMath, Rows, Tile, TiledRows, Totals, sum_tolerance
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType

# Reals that `transfer_state` in reduce.h keeps of a row.
OP_OF = {"none": "softmax", "sparse": "loss", "dense": "loss", "reference": "compare"}
STATE_FIELDS = {"softmax": 7, "loss": 15, "compare": 16}


def _within_range(factor: float, real: DType) -> float:
    """A factor that became 0 or infinite would meet the other and make NaN."""
    limits = np.finfo(real)
    return min(max(factor, float(limits.tiny)), float(limits.max))


class DeviceRows(TiledRows):
    def __init__(self, channels: Channels, math: RowMath, rows: Rows) -> None:
        self._channels, self._device = channels, channels.device
        self._math, self._rows, self._op = math, rows, OP_OF[math.target]
        order = -1 if self._op == "compare" else 1
        self._values = rows.columns.get("value")
        self._predicted, self._other_predicted = map(
            rows.columns.get, ("predicted", "reference_predicted")[::order]
        )
        self._call = Call(
            rows=rows.outer * rows.inner,
            inner=rows.inner,
            strided=math.strided or rows.inner > 1,
            log=math.log,
            from_probs=math.from_probs,
            inverse_temperature=_within_range(1 / math.temperature, math.real),
            exponent_scale=_within_range(log2(e) / math.temperature, math.real),
            softcap=math.softcap and _within_range(math.softcap, math.real),
            label_share=1 - math.smoothing,
            smoothing_share=math.smoothing / math.classes,
            z_loss=math.z_loss,
            gradient_scale=math.gradient_scale / math.temperature,
            top_k=0 if rows.top_logits is None else rows.top_logits.shape[1],
        )
        # What must outlast a call, which a channel's buffers do not.
        self._kept = DeviceBuffers(channels)
        self._variant = Variant("rows", math.real, self._op)
        self._resume = Phase(0)
        self._top: TopLists | None = None
        self._emitted = Totals()

    def whole(self, tile: Tile) -> Totals:
        """One launch for all steps, where one covers the width."""
        emits = tile.output is not None or self._op == "compare"
        with self._channels.lend() as work:
            fused = tile.logits.shape[1] <= max_launch_width(self._device, bool(self._call.strided))
            self._send_rows(work, work.buffers)
            self._send_tile(work, tile)
            self._reserve_results(work)
            if fused:
                self._run(work, tile, Phase.REDUCE | Phase.FINISH | (Phase.EMIT if emits else 0))
            else:
                self._reserve_state(work.buffers)
                self._run(work, tile, Phase.REDUCE | Phase.SAVE_STATE)
                if emits:
                    self._run(work, tile, self._emit_steps)
                self._run_finish(work)
            work.receive("output", tile.output)
            return self._receive_results(work)

    def reduce(self, tile: Tile) -> None:
        with self._channels.lend() as work:
            if not self._call.state:
                self._send_rows(work, self._kept)
                self._reserve_state(self._kept)
            self._send_tile(work, tile._replace(output=None))
            self._run(work, tile, Phase.REDUCE | Phase.SAVE_STATE)
            if self._call.top_k:
                self._top = self._top or TopLists(work, self._kept, self._math, self._rows)
                self._top.merge(work, tile, self._call.logits)
                self._call.top_indices = self._top.classes_address

    def emit(self, tile: Tile) -> None:
        with self._channels.lend() as work:
            self._send_tile(work, tile)
            work.start_totals(self._call)
            self._run(work, tile, self._emit_steps)
            work.receive("output", tile.output)
            self._emitted = self._emitted.plus(work.totals(self._call, self._math.real))

    def finish(self) -> Totals:
        with self._channels.lend() as work:
            self._reserve_results(work)
            self._run_finish(work)
            if self._top:
                self._top.receive_classes(work)
            return self._emitted.plus(self._receive_results(work))

    @property
    def _emit_steps(self) -> Phase:
        return Phase.EMIT | Phase.SAVE_STATE if self._op == "compare" else Phase.EMIT

    def _fitted(self, values: Array | None) -> Array | None:
        """Labels and weights need no more precision than the arithmetic has."""
        if values is None or values.dtype != FLOAT64 or self._device.has_float64:
            return values
        with np.errstate(over="ignore"):
            return values.astype(FLOAT32)

    def _send_rows(self, work: Channel, buffers: DeviceBuffers) -> None:
        call = self._call
        call.labels = work.send(buffers, "labels", self._rows.labels)
        call.weights = work.send(buffers, "weights", self._fitted(self._rows.weights))
        call.class_weights = work.send(buffers, "class_weights", self._math.class_weights)

    def _reserve_state(self, buffers: DeviceBuffers) -> None:
        nbytes = STATE_FIELDS[self._op] * self._call.rows * self._math.real.itemsize
        self._call.state = buffers.get("state", nbytes).address

    def _send_tile(self, work: Channel, tile: Tile) -> None:
        call, math = self._call, self._math
        if self._op == "compare":
            tile = tile._replace(logits=tile.other, other=tile.logits)
        other = self._fitted(tile.other) if self._op == "loss" else tile.other
        call.logits_type, call.other_type, call.output_type = (
            type_code(tile.logits if array is None else array) for array in (tile.logits, other, tile.output)
        )
        dtypes = {TYPES[code] for code in (call.logits_type, call.other_type, call.output_type)}
        if "float64" in dtypes:
            require_float64(self._device)
        call.logits = work.send(work.buffers, "logits", tile.logits)
        call.other = work.send(work.buffers, "other", other)
        call.output = work.reserve("output", tile.output)
        call.label_tolerance = sum_tolerance(tile.other)
        plain = (
            not (math.softcap or math.from_probs or math.smoothing or self._dense) and math.real == FLOAT32
        )
        hot = self._device.specialises and plain and len(dtypes) == 1 and dtypes <= set(HOT_TYPES)
        self._variant = Variant("rows", math.real, self._op, dtypes.pop() if hot else "")

    @property
    def _dense(self) -> bool:
        return self._op == "loss" and self._rows.labels is None

    def _launches(self, tile: Tile) -> Iterator[None]:
        """Points the call at each part of the tile in turn."""
        call = self._call
        call.tile_width, limit = tile.logits.shape[1], max_launch_width(self._device, bool(call.strided))
        for offset in range(0, call.tile_width, limit):
            call.tile_offset, call.start = offset, tile.start + offset
            call.width = min(limit, call.tile_width - offset)
            yield

    def _run(self, work: Channel, tile: Tile, steps: int) -> None:
        call = self._call
        if self._op == "compare":
            tile = tile._replace(logits=tile.other, other=tile.logits)
        traffic = Traffic(
            logits=tile.logits.itemsize,
            other=0 if tile.other is None else tile.other.itemsize,
            output=tile.output.itemsize if tile.output is not None and steps & Phase.EMIT else 0,
            passes=(steps & (Phase.REDUCE | Phase.EMIT)).bit_count(),
        )
        for _ in self._launches(tile):
            call.steps = steps | self._resume
            work.launch(self._variant, deal_rows(self._device, call, self._math.real, traffic), call)
            self._resume = Phase.LOAD_STATE

    def _run_finish(self, work: Channel) -> None:
        call = self._call
        call.steps, call.width = Phase.LOAD_STATE | Phase.FINISH, 1
        work.launch(self._variant, deal_rows(self._device, call, self._math.real), call)

    def _reserve_results(self, work: Channel) -> None:
        call, rows, op = self._call, self._rows, self._op

        def terms(role: str, wanted: bool) -> int:
            return work.buffers.get(role, call.rows * self._math.real.itemsize).address if wanted else 0

        call.values = work.reserve("values", self._values) or terms("values", op != "softmax")
        call.dense_weight = terms("dense_weight", self._dense)
        call.nll = terms("nll", rows.labels is not None)
        call.other_nll = terms("other_nll", rows.labels is not None and op == "compare")
        call.predicted = work.reserve("predicted", self._predicted)
        call.other_predicted = work.reserve("other_predicted", self._other_predicted)
        work.start_totals(call)

    def _receive_results(self, work: Channel) -> Totals:
        work.receive("values", self._values)
        work.receive("predicted", self._predicted)
        work.receive("other_predicted", self._other_predicted)
        totals = work.totals(self._call, self._math.real)
        if self._op == "compare":
            return totals._replace(nll_sum=totals.reference_nll_sum, reference_nll_sum=totals.nll_sum)
        return totals
