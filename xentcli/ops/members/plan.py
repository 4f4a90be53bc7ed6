"""Cutting a member into blocks, and its inputs into groups that are read together."""

import resource
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.terms import MOST_TERMS, sums_per_value
from xentcli.dtypes import FLOAT32, FLOAT64, DType, is_float
from xentcli.engine import plan
from xentcli.engine.plan import Budget, Grid
from xentcli.ops.members.formula import Formula, Member
from xentcli.stores.boxes import Shape
from xentcli.stores.formats.arrays import ArraySink, ArraySource
from xentcli.stores.protocol import Sink, Source, TensorInfo

# For each element of two inputs: room to convert them on the host, and to mirror them on a SYCL device.
CONVERSION_BYTES, MIRROR_BYTES = 16, 24


class MemberPlan(NamedTuple):
    grid: Grid
    # What one thread needs for a block.
    memory: int
    # How its terms are summed.
    real: DType
    compensated: bool


def _layout_of(tensor: TensorInfo) -> tuple[object, ...]:
    """The properties of a tensor that planning depends on."""
    traits = (tensor.fortran, tensor.flat, tensor.remote, tensor.on_device, tensor.overhead)
    return (tensor.shape, tensor.dtype, tensor.chunks, *traits)


def _most_mapped(threads: int) -> int:
    """How many inputs a thread may map at once. Each takes a descriptor, and half of those stay free."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_TERMS if limit == resource.RLIM_INFINITY else max(1, limit // 2 // threads - 2)


class MemberPlanner:
    def __init__(self, formula: Formula, budget: Budget, block_bytes: int, mirrored: bool) -> None:
        self.formula, self.budget, self.block_bytes, self.mirrored = formula, budget, block_bytes, mirrored
        # How many terms are read and summed at once. This changes no bit of the result.
        self.at_once = min(len(formula.terms), MOST_TERMS, _most_mapped(budget.threads))

    def plan_all(self, members: Sequence[Member]) -> list[MemberPlan]:
        """Lowers `at_once` until the members' smallest blocks let every thread work."""
        while True:
            by_layout: dict[tuple[object, ...], MemberPlan] = {}
            plans = []
            for member in members:
                layouts = map(_layout_of, member.sources())
                key = (member.is_kept, _layout_of(member.sink), *dict.fromkeys(layouts))
                if key not in by_layout:
                    by_layout[key] = self.plan(member)
                plans.append(by_layout[key])
            if self.at_once == 1 or all(each.memory <= self.budget.share for each in by_layout.values()):
                return plans
            self.at_once //= 2

    def plan(self, member: Member, step: Shape | None = None) -> MemberPlan:
        """`step` is the shape of its blocks, if an interrupted attempt has settled that."""
        formula, sources, sink = self.formula, list(member.sources()), member.sink
        double = any(tensor.dtype in (FLOAT64, np.complex128) for tensor in (*sources, sink))
        real, compensated = FLOAT64 if double or formula.is_merge else FLOAT32, double and formula.is_merge
        in_one_call = len(formula.terms) == self.at_once
        if in_one_call and _needs_no_buffers(sources, sink):
            whole = Grid(sink.shape, tuple(max(1, size) for size in sink.shape))
            return MemberPlan(whole, 0, real, compensated)
        sums = real.itemsize * sums_per_value(compensated) * (2 if sink.dtype.kind == "c" else 1)
        # A SYCL device mirrors both the earlier sums and the new.
        sum_bytes = 0 if in_one_call else sums * (3 if self.mirrored else 1)
        grid, memory = self._blocks(member.sources_read(formula), sink, sum_bytes, step)
        return MemberPlan(grid, memory, real, compensated)

    def _blocks(
        self, sources: list[Source], sink: Sink, sum_bytes: int, step: Shape | None
    ) -> tuple[Grid, int]:
        """Returns the blocks, and the memory for one. Sources share buffers if there are too few."""
        slots = min(len(sources), self.at_once + self.formula.on_base)
        if take_turns := len(sources) > slots:
            sources = list({_layout_of(source): source for source in sources}.values())
        shape, budget, pairs = sink.shape, self.budget, -(-slots // 2)
        tensors: list[TensorInfo] = [*sources, sink]
        mixed = len({tensor.dtype for tensor in tensors}) > 1
        spare = sum_bytes + pairs * (CONVERSION_BYTES * mixed + MIRROR_BYTES * self.mirrored)

        def cost(step: Shape) -> int:
            each = [plan.box_bytes(source, prod(step)) for source in sources]
            inputs = slots * max(each) if take_turns else sum(each)
            return inputs + plan.box_bytes(sink, prod(step)) + spare * prod(step)

        wishes = ([plan.adjacent_box(t, size) for t in tensors] for size in plan.adjacent_sizes(tensors))
        least_boxes = [tuple(map(max, zip(*boxes, strict=True))) for boxes in wishes]
        read = plan.common_unit(shape, [source.chunks for source in sources])
        lead = max(sources, key=lambda source: prod(source.chunks or ())).chunks
        units = plan.candidate_units(shape, lead, read, plan.common_unit(shape, [sink.chunks]), least_boxes)
        unit = units[plan.first_fitting([cost(unit) for unit in units], budget)]
        elements = self.block_bytes // pairs // sink.dtype.itemsize
        step = step or plan.grown_to_fit(unit, shape, elements, cost, budget, sources[0].fortran)
        return Grid(shape, step), cost(step)


def _needs_no_buffers(sources: Sequence[Source], sink: Sink) -> bool:
    """Contiguous floats on a device are summed where they lie, and fastest in one launch."""
    return all(
        isinstance(tensor, ArraySink | ArraySource)
        and tensor.on_device
        and is_float(tensor.dtype)
        and tensor.array.flags.c_contiguous
        for tensor in (sink, *sources)
    )
