"""A band of rows on a device: which arrays go there, and which steps of the row kernel run."""

from collections.abc import Mapping

import numpy as np

from xentcli.backends import schema
from xentcli.backends.device.adapter import Device
from xentcli.backends.device.channel import Channel, Channels, DeviceBuffers
from xentcli.backends.device.geometry import Traffic, deal_rows, max_launch_width
from xentcli.backends.device.row_kernel import Step, new_call, program_for
from xentcli.backends.device.top_k import TopLists
from xentcli.backends.device.totals import PendingTotals, sums_of
from xentcli.backends.products.kernels import ProductTile
from xentcli.backends.protocol import RowMath, Rows, Tile, TiledRows, Totals, compares_again, features
from xentcli.backends.schema import Has
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT32, FLOAT64, Array

# The fields of Rows that the kernel reads.
ROW_INPUTS = tuple(
    name for name, operand in schema.OPERANDS.items() if operand.length != "width" and not operand.written
)
# With any of these, reducing a tile takes a second sweep over it.
SECOND_SWEEP = Has.CLASS_SUMS | Has.SOFT | Has.DIVERGENCE


def row_bytes(math: RowMath, width: int) -> int:
    """Bounds the device memory that one row takes, whichever columns are wanted."""
    has = ~schema.NOTHING
    tiles = 3 if math.target in ("dense", "reference") else 2
    per_row = schema.state_paths(has), sums_of(has.value), schema.COLUMNS, schema.SEGMENT_SUMS
    reals = tiles * width + sum(map(len, per_row))
    return reals * math.real.itemsize + (len(ROW_INPUTS) + 3 * math.listed) * FLOAT64.itemsize


def _fitted(device: Device, values: Array | None) -> Array | None:
    """Narrows float64 targets and weights to float32 on a device that has no float64."""
    if values is None or device.has_float64 or values.dtype != FLOAT64:
        return values
    with np.errstate(over="ignore"):
        return values.astype(FLOAT32)


class DeviceRows(TiledRows):
    def __init__(self, channels: Channels, math: RowMath, per_row: Rows) -> None:
        self._channels, self._device, self._math, self._per_row = channels, channels.device, math, per_row
        self._device.require(math.real)
        self._has, self._call = features(math, per_row), new_call(math, per_row)
        self._inputs = {name: _fitted(self._device, getattr(per_row, name)) for name in ROW_INPUTS}
        self._most_width = max_launch_width(self._device, self._call.k.strided)
        # These buffers last from tile to tile. A channel's own are reused by the next call.
        self._kept = DeviceBuffers(channels)
        self._has_state = self._has_listed_sums = False
        self._top: TopLists | None = None

    def whole(self, tile: Tile) -> Totals:
        tile = self._fitted_tile(tile)
        with self._channels.lend() as work:
            self._send_rows(work, work.buffers)
            self._send_tile(work, tile)
            if tile.logits.shape[1] <= self._most_width:
                self._place_columns(work)
                steps = Step.REDUCE | Step.COMPARE if Has.DIVERGENCE in self._has else Step.REDUCE
                self._run(work, tile, steps | Step.FINISH | self._second_steps(tile) & ~Step.SAVE_STATE)
                return self._totals.collect(work)
            self._place_state(work, work.buffers)
            self._run_reduce(work, tile)
            if compares_again(self._math):
                self._run(work, tile, Step.COMPARE | Step.SAVE_STATE)
            if self._second_steps(tile):
                self._run_second(work, tile)
            return self._run_finish(work)

    def reduce(self, tile: Tile) -> None:
        tile = self._fitted_tile(tile._replace(output=None))
        with self._channels.lend() as work:
            if not self._has_state:
                self._send_rows(work, self._kept)
                self._place_state(work, self._kept)
            self._send_tile(work, tile)
            self._run_reduce(work, tile)
            if self._call.top_k:
                self._top = self._top or TopLists(work, self._kept, self._math, self._per_row)
                self._top.merge(work, tile, self._call)

    def compare(self, tile: Tile) -> None:
        tile = self._fitted_tile(tile._replace(output=None))
        with self._channels.lend() as work:
            self._send_tile(work, tile)
            self._run(work, tile, Step.COMPARE | Step.SAVE_STATE)

    def emit(self, tile: Tile) -> None:
        if self._second_steps(tile):
            tile = self._fitted_tile(tile)
            with self._channels.lend() as work:
                self._send_tile(work, tile)
                self._run_second(work, tile)
                work.receive()

    def finish(self) -> Totals:
        with self._channels.lend() as work:
            totals = self._run_finish(work)
            if self._top:
                self._top.receive(work, "top_indices")
            return totals

    def kept(self) -> dict[str, Array]:
        state, paths = to_host(self._state), schema.state_paths(self._has)
        kept = dict(zip(paths, state, strict=False))
        return kept | (
            {"listed": state[len(paths) :].reshape(self._call.rows, -1)} if self._call.listed else {}
        )

    def restore(self, kept: Mapping[str, Array]) -> None:
        with self._channels.lend() as work:
            self._send_rows(work, self._kept)
            self._place_state(work, self._kept)
        paths = schema.state_paths(self._has) + ("listed",) * bool(self._call.listed)
        self._state[...] = np.concatenate([kept[path].ravel() for path in paths]).reshape(self._state.shape)
        self._has_state = True

    def _second_steps(self, tile: Tile) -> Step:
        """Returns the steps that a tile needs once all classes of its rows are reduced."""
        ranking = Step.COUNT_RANK | Step.SAVE_STATE if Has.RANK in self._has else Step(0)
        return ranking if tile.output is None else ranking | Step.EMIT

    def _fitted_tile(self, tile: Tile) -> Tile:
        if self._call.top_k and isinstance(tile.logits, ProductTile):
            tile = tile._replace(logits=tile.logits.made())  # the kernel of the top k reads only plain tiles
        tile = tile._replace(other=_fitted(self._device, tile.other)) if Has.DENSE in self._has else tile
        self._device.require(*(array.dtype for array in tile[1:] if array is not None))
        return tile

    def _send_rows(self, work: Channel, buffers: DeviceBuffers) -> None:
        work.fill(self._call, buffers, class_weights=self._math.class_weights, **self._inputs)
        self._totals = PendingTotals(work, buffers, self._call, self._math.real, self._per_row)

    def _send_tile(self, work: Channel, tile: Tile) -> None:
        for name, values in (("logits", tile.logits), ("other", tile.other)):
            seats = bias = None
            if isinstance(values, ProductTile):
                seats, bias, values = values.seats, values.bias, values.products
            work.fill(self._call, **{name: values, f"{name}_seats": seats, f"{name}_bias": bias})
        work.fill(self._call, output=work.output("output", tile.output))

    def _place_state(self, work: Channel, buffers: DeviceBuffers) -> None:
        """Allocates the state as unsigned integers, since its fields are a mix of floats and integers."""
        call, fields = self._call, len(schema.state_paths(self._has))
        bits = np.dtype(f"u{self._math.real.itemsize}")
        self._state = buffers.get("state", (fields + call.listed, call.rows), bits)
        work.fill(call, state=self._state, kept_listed=self._state[fields:])

    def _place_columns(self, work: Channel) -> None:
        work.fill(self._call, **{name: work.output(name, a) for name, a in self._per_row.columns.items()})

    def _run_reduce(self, work: Channel, tile: Tile) -> None:
        """Reduces one of several tiles. A divergence with a chain rule is summed in the same launch."""
        is_chained = Has.REFERENCE in self._has and Has.PULLS not in self._has
        self._run(work, tile, Step.REDUCE | Step.SAVE_STATE | (Step.COMPARE if is_chained else Step(0)))

    def _run_second(self, work: Channel, tile: Tile) -> None:
        if Has.LISTED | Has.SUMMED_GRADIENT in self._has and not self._has_listed_sums:
            self._has_listed_sums = True
            self._run(work, None, Step.COMPARE | Step.SAVE_STATE)
        self._run(work, tile, self._second_steps(tile))

    def _run_finish(self, work: Channel) -> Totals:
        self._place_columns(work)
        self._run(work, None, Step.COMPARE | Step.FINISH if Has.LISTED in self._has else Step.FINISH)
        return self._totals.collect(work)

    def _run(self, work: Channel, tile: Tile | None, steps: Step) -> None:
        """Launches the row kernel, several times if the tile is too wide for one launch."""
        call, real, traffic = self._call, self._math.real, None
        start, call.tile_width = (0, 1) if tile is None else (tile.start, tile.logits.shape[1])
        if tile is not None:
            sweeps = (steps & (Step.REDUCE | Step.COUNT_RANK | Step.EMIT)).bit_count()
            traffic = Traffic(
                logits=tile.logits.itemsize,
                other=0 if tile.other is None else tile.other.itemsize,
                output=tile.output.itemsize if tile.output is not None and Step.EMIT in steps else 0,
                rereads=sweeps > 1 or (Step.REDUCE in steps and bool(self._has & SECOND_SWEEP)),
            )
        for offset in range(0, call.tile_width, self._most_width):
            call.tile_offset, call.start = offset, start + offset
            call.width = min(self._most_width, call.tile_width - offset)
            call.steps = steps | Step.LOAD_STATE if self._has_state else steps
            self._has_state |= Step.SAVE_STATE in steps
            grid = deal_rows(self._device, call, real, traffic)
            work.run(program_for(self._device, call, real), grid, call)
