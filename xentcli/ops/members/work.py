"""The blocks of update."""

from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.backends.terms import Terms
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, is_float, widen
from xentcli.engine import plan
from xentcli.engine.plan import Budget, Grid, Grids
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.operation import BackendWork
from xentcli.ops.rows.statistic import Tally
from xentcli.stores.boxes import Box, Shape, moved
from xentcli.stores.protocol import Sink, Source, Tensor

UpdateOp = Literal["assign", "add", "sub", "lerp"]


class Member(NamedTuple):
    params: Source
    # None for a member that is copied unchanged.
    update: Source | None
    sink: Sink
    # Where the sources' axis 0 has the sink's first entry.
    start: int = 0


def _is_double(dtype: DType) -> bool:
    return dtype in (FLOAT64, np.complex128)


def _as_reals(array: Array) -> Array:
    flat = array.reshape(-1)
    return flat.view(np.finfo(flat.dtype).dtype) if flat.dtype.kind == "c" else flat


class UpdateWork(BackendWork):
    def __init__(self, context: Context, members: list[Member], op: UpdateOp, scale: float) -> None:
        super().__init__(context)
        budget = context.budget
        self.members, self.op, self.scale = members, op, scale
        self.input_bytes = sum(
            prod(m.sink.shape) * s.dtype.itemsize for m in members for s in self._sources(m)
        )
        preferred = self.backend.block_bytes * (
            2 if any(m.sink.remote or m.params.remote for m in members) else 1
        )
        planned = [
            self._plan(member, budget, budget.block_bytes(preferred, self.input_bytes)) for member in members
        ]
        self.grids = Grids(grid for grid, _ in planned)
        self.blocks, self.plan = self.grids.size, self.grids.grids
        self.block_memory = max((memory for grid, memory in planned if grid.size), default=0)

    def _sources(self, member: Member) -> list[Source]:
        if member.update is None:
            return [member.params]
        return [member.update] if self.op == "assign" else [member.params, member.update]

    def _plan(self, member: Member, budget: Budget, block_bytes: int) -> tuple[Grid, int]:
        sources, sink = self._sources(member), member.sink
        shape = sink.shape
        tensors: list[Tensor] = [*sources, sink]
        # Converted on the host, or mirrored on a device that shares its memory.
        spare = 16 * (len({tensor.dtype for tensor in tensors}) > 1) + 24 * (self.backend_name == "sycl")

        def cost(step: Shape) -> int:
            return sum(plan.box_bytes(tensor, prod(step)) for tensor in tensors) + spare * prod(step)

        runs = [
            tuple(map(max, zip(*(plan.long_run(tensor, run_bytes) for tensor in tensors), strict=True)))
            for run_bytes in plan.RUN_BYTES
        ]
        read = plan.common_unit(shape, [source.chunks for source in sources])
        lead = max(sources, key=lambda source: prod(source.chunks or ())).chunks
        units = plan.candidate_units(shape, lead, read, plan.common_unit(shape, [sink.chunks]), runs)
        costs = [cost(unit) for unit in units]
        unit = units[plan.first_fitting(costs, budget)]
        step = plan.grown_to_fit(
            unit, shape, block_bytes // sink.dtype.itemsize, cost, budget, sources[0].fortran
        )
        return Grid(shape, step), cost(step)

    def partial(self, stored: Any = None) -> Tally:
        return Tally(
            Totals(**{k: v for k, v in (stored or {}).get("totals", {}).items() if k in Totals._fields}), {}
        )

    def compute(self, number: int, space: Workspace) -> Tally:
        which, box = self.grids.locate(number)
        member = self.members[which]
        sources, within = self._sources(member), moved(box, member.start)
        roles = (
            ("params", "update") if len(sources) == 2 else ("params" if member.update is None else "update",)
        )
        arrays = [
            space.read(source, within, role, within) for source, role in zip(sources, roles, strict=True)
        ]
        unchanged = member.update is None or (self.op == "assign" and self.scale == 1)
        if unchanged and sources[0].dtype == member.sink.dtype:
            space.write(member.sink, box, arrays[0])
            return Tally(Totals(), {})
        return Tally(self._apply(member, box, arrays, space), {})

    def _apply(self, member: Member, box: Box, arrays: list[Array], space: Workspace) -> Totals:
        assert member.update is not None
        dtype, update = member.sink.dtype, arrays[-1]
        double = any(map(_is_double, (member.params.dtype, member.update.dtype, dtype)))
        real = FLOAT64 if double else FLOAT32
        if dtype.kind == "c" and update.dtype.kind != "c":
            update = widen(update, real).astype(np.result_type(real, np.complex64))
        elif dtype.kind != "c" and not is_float(update.dtype):
            update = update.astype(real if is_float(dtype) else dtype, copy=False)
        params = _as_reals(arrays[0]) if len(arrays) == 2 else None
        weight = -self.scale if self.op == "sub" else self.scale
        terms = Terms(real, [_as_reals(update)], [weight], params, relative=self.op == "lerp")
        with space.writing(member.sink, box, "output") as output:
            counts = self.backend.update(terms, _as_reals(output))
        return Totals(overflowed=counts.overflowed, nonzero=counts.nonzero, rounded_away=counts.rounded_away)
