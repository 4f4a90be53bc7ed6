"""A band of rows on a device: which arrays go there, and which steps of the row kernel run."""

from collections.abc import Mapping

import numpy as np

from xentcli.backends import schema
from xentcli.backends.device.adapter import Device
from xentcli.backends.device.call import Call, Step, pack
from xentcli.backends.device.channel import Channel, Channels, DeviceBuffers, require_float64
from xentcli.backends.device.geometry import Traffic, deal_rows, max_launch_width
from xentcli.backends.device.top_k import TopLists
from xentcli.backends.device.totals import PendingTotals, sums_of
from xentcli.backends.device.variants import variant_for
from xentcli.backends.products.kernels import ProductTile
from xentcli.backends.protocol import (
    RowMath,
    Rows,
    Tile,
    TiledRows,
    Totals,
    compares_again,
    constants,
    features,
)
from xentcli.backends.schema import Has
from xentcli.device_array import to_host
from xentcli.dtypes import BYTE, FLOAT32, FLOAT64, Array

# The fields of Rows that the kernel reads.
ROW_INPUTS = tuple(
    name for name, operand in schema.OPERANDS.items() if operand.length != "width" and not operand.written
)
# With any of these, reducing a tile takes a second sweep over it.
SECOND_SWEEP = Has.CLASS_SUMS | Has.SOFT | Has.DIVERGENCE


def row_bytes(math: RowMath, width: int) -> int:
    """A bound on a row's share of the device's buffers, whichever columns are wanted."""
    has = ~schema.NOTHING
    tiles = 3 if math.target in ("dense", "reference") else 2
    reals = tiles * width + len(schema.state_paths(has)) + len(sums_of(has.value)) + len(schema.COLUMNS)
    reals += len(schema.SEGMENT_SUMS)
    return reals * math.real.itemsize + (len(ROW_INPUTS) + 3 * math.listed) * FLOAT64.itemsize


def _fitted(device: Device, values: Array | None) -> Array | None:
    """Targets and weights need no more precision than the arithmetic has."""
    if values is None or device.has_float64 or values.dtype != FLOAT64:
        return values
    with np.errstate(over="ignore"):
        return values.astype(FLOAT32)


class DeviceRows(TiledRows):
    def __init__(self, channels: Channels, math: RowMath, rows: Rows) -> None:
        self._channels, self._device = channels, channels.device
        self._math, self._rows, self._has = math, rows, features(math, rows)
        if math.real == FLOAT64:
            require_float64(self._device)
        self._call = call = Call(
            constants(math, rows), rows=rows.outer * rows.inner, inner=rows.inner, listed=math.listed
        )
        call.top_k = 0 if rows.top_logits is None else rows.top_logits.shape[1]
        if rows.labels is not None and math.ignore_index is not None:
            limits = np.iinfo(rows.labels.dtype)
            call.ignores_label = limits.min <= math.ignore_index <= limits.max
            call.ignored_label = math.ignore_index % 2**64
        self._inputs = {name: _fitted(self._device, getattr(rows, name)) for name in ROW_INPUTS}
        self._inputs["class_weights"] = math.class_weights
        # What must outlast a call, which a channel's buffers do not.
        self._kept = DeviceBuffers(channels)
        self._has_state = self._has_listed_sums = False
        self._top: TopLists | None = None

    def whole(self, tile: Tile) -> Totals:
        tile = self._fitted_tile(tile)
        with self._channels.lend() as work:
            self._send_rows(work, work.buffers)
            self._send_tile(work, tile)
            self._totals = PendingTotals(work, work.buffers, self._call, self._math.real, self._rows)
            self._reserve_columns(work)
            second_steps = self._second_steps(tile)
            if tile.logits.shape[1] <= max_launch_width(self._device, self._strided):
                first_steps = Step.REDUCE | Step.COMPARE if Has.DIVERGENCE in self._has else Step.REDUCE
                self._run(work, tile, first_steps | Step.FINISH | second_steps & ~Step.SAVE_STATE)
            else:
                self._reserve_state(work.buffers)
                self._run(work, tile, self._reducing_steps)
                if compares_again(self._math):
                    self._run(work, tile, Step.COMPARE | Step.SAVE_STATE)
                if second_steps:
                    self._run_second(work, tile, second_steps)
                self._run_finish(work)
            work.receive("output", tile.output)
            return self._receive_results(work)

    def reduce(self, tile: Tile) -> None:
        tile = self._fitted_tile(tile._replace(output=None))
        with self._channels.lend() as work:
            if not self._has_state:
                self._begin_tiles(work)
            self._send_tile(work, tile)
            self._run(work, tile, self._reducing_steps)
            if self._call.top_k:
                self._top = self._top or TopLists(work, self._kept, self._math, self._rows)
                self._top.merge(work, tile, self._call.addresses["logits"])
                self._call.addresses["top_indices"] = self._top.classes_address

    def compare(self, tile: Tile) -> None:
        tile = tile._replace(output=None)
        with self._channels.lend() as work:
            self._send_tile(work, tile)
            self._run(work, tile, Step.COMPARE | Step.SAVE_STATE)

    def emit(self, tile: Tile) -> None:
        if not (steps := self._second_steps(tile)):
            return
        tile = self._fitted_tile(tile)
        with self._channels.lend() as work:
            self._send_tile(work, tile)
            self._run_second(work, tile, steps)
            work.receive("output", tile.output)

    def finish(self) -> Totals:
        with self._channels.lend() as work:
            self._reserve_columns(work)
            self._run_finish(work)
            if self._top:
                self._top.receive_classes(work)
            return self._receive_results(work)

    @property
    def _strided(self) -> bool:
        return bool(self._call.constants["strided"])

    @property
    def _reducing_steps(self) -> Step:
        """For one of several tiles. A divergence with a chain rule is summed at once."""
        is_chained = Has.REFERENCE in self._has and Has.PULLS not in self._has
        return Step.REDUCE | Step.SAVE_STATE | (Step.COMPARE if is_chained else Step(0))

    def _second_steps(self, tile: Tile) -> Step:
        """What a tile needs once all of its rows' classes are reduced."""
        ranking = Step.COUNT_RANK | Step.SAVE_STATE if Has.RANK in self._has else Step(0)
        return ranking if tile.output is None else ranking | Step.EMIT

    def _fitted_tile(self, tile: Tile) -> Tile:
        if self._call.top_k and isinstance(tile.logits, ProductTile):
            tile = tile._replace(logits=tile.logits.made())  # the kernel of the top k reads only plain tiles
        return tile._replace(other=_fitted(self._device, tile.other)) if Has.DENSE in self._has else tile

    def _send_rows(self, work: Channel, buffers: DeviceBuffers) -> None:
        for name, array in self._inputs.items():
            if array is not None:
                self._call.point(name, work.send(buffers, name, array), array)

    def _send_tile(self, work: Channel, tile: Tile) -> None:
        if any(
            array is not None and array.dtype == FLOAT64 for array in (tile.logits, tile.other, tile.output)
        ):
            require_float64(self._device)
        call = self._call
        call.logits_seats, call.logits_bias = self._send_input(work, "logits", tile.logits)
        call.other_seats, call.other_bias = self._send_input(work, "other", tile.other)
        call.point("output", work.reserve("output", tile.output), tile.output)

    def _send_input(self, work: Channel, name: str, values: Array | None) -> tuple[int, int]:
        """Returns the addresses of its seats and its bias."""
        seats = bias = None
        if isinstance(values, ProductTile):
            seats, bias, values = values.seats, values.bias, values.products
        self._call.point(name, work.send(work.buffers, name, values), values)
        return work.adopt(seats), work.adopt(bias)

    def _reserve_state(self, buffers: DeviceBuffers) -> None:
        call = self._call
        field_bytes, fields = call.rows * self._math.real.itemsize, len(schema.state_paths(self._has))
        call.state = buffers.get("state", (fields + call.listed) * field_bytes).address
        call.kept_listed = call.state + fields * field_bytes

    def _reserve_columns(self, work: Channel) -> None:
        for name, column in self._rows.columns.items():
            self._call.point(name, work.reserve(name, column), column)

    def _receive_results(self, work: Channel) -> Totals:
        for name, column in self._rows.columns.items():
            work.receive(name, column)
        return self._totals.collect(work)

    def _run(self, work: Channel, tile: Tile, steps: Step) -> None:
        call = self._call
        sweeps = (steps & (Step.REDUCE | Step.COUNT_RANK | Step.EMIT)).bit_count()
        traffic = Traffic(
            logits=tile.logits.itemsize,
            other=0 if tile.other is None else tile.other.itemsize,
            output=tile.output.itemsize if tile.output is not None and Step.EMIT in steps else 0,
            rereads=sweeps > 1 or (Step.REDUCE in steps and bool(self._has & SECOND_SWEEP)),
        )
        call.tile_width, limit = tile.logits.shape[1], max_launch_width(self._device, self._strided)
        for offset in range(0, call.tile_width, limit):
            call.tile_offset, call.start = offset, tile.start + offset
            call.width = min(limit, call.tile_width - offset)
            self._launch(work, steps, traffic)

    def _run_second(self, work: Channel, tile: Tile, steps: Step) -> None:
        if Has.LISTED | Has.SUMMED_GRADIENT in self._has and not self._has_listed_sums:
            self._has_listed_sums = True
            self._run_without_tile(work, Step.COMPARE | Step.SAVE_STATE)
        self._run(work, tile, steps)

    def _run_finish(self, work: Channel) -> None:
        self._run_without_tile(work, Step.COMPARE | Step.FINISH if Has.LISTED in self._has else Step.FINISH)

    def _run_without_tile(self, work: Channel, steps: Step) -> None:
        call = self._call
        call.tile_offset = call.start = 0
        call.tile_width = call.width = 1
        self._launch(work, steps)

    def _launch(self, work: Channel, steps: Step, traffic: Traffic | None = None) -> None:
        call, real = self._call, self._math.real
        call.steps = (steps | Step.LOAD_STATE if self._has_state else steps).value
        self._has_state |= Step.SAVE_STATE in steps
        grid = deal_rows(self._device, call, real, traffic)
        work.launch_packed(variant_for(self._device, call, real), grid, pack(call, real))

    def _state_bytes(self) -> Array:
        reals = (len(schema.state_paths(self._has)) + self._call.listed) * self._call.rows
        return self._kept.get("state", size := reals * self._math.real.itemsize)[:size]

    def kept(self) -> dict[str, Array]:
        state = to_host(self._state_bytes()).view(f"u{self._math.real.itemsize}")
        paths = schema.state_paths(self._has)
        *fields, listed = np.split(state, np.arange(1, len(paths) + 1) * self._call.rows)
        kept = dict(zip(paths, fields, strict=True))
        return kept | ({"listed": listed.reshape(self._call.rows, -1)} if self._call.listed else {})

    def restore(self, kept: Mapping[str, Array]) -> None:
        paths = schema.state_paths(self._has) + ("listed",) * bool(self._call.listed)
        self._state_bytes()[...] = np.concatenate([kept[path].ravel() for path in paths]).view(BYTE)
        with self._channels.lend() as work:
            self._begin_tiles(work)
        self._has_state = True

    def _begin_tiles(self, work: Channel) -> None:
        self._send_rows(work, self._kept)
        self._reserve_state(self._kept)
        self._totals = PendingTotals(work, self._kept, self._call, self._math.real, self._rows)
