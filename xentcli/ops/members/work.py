"""The blocks of update and merge."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.terms import Terms, UpdateCounts, sums_per_value
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT16, FLOAT32, Array, DType, dtype_name, is_bfloat16, is_float, widen
from xentcli.engine.plan import Grids
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.context import Context
from xentcli.ops.members.formula import Formula, Member
from xentcli.ops.members.plan import MemberPlan, MemberPlanner
from xentcli.stores.boxes import Box, Shape, moved

# A slot names a buffer. Those of the terms are numbered from 0.
BASE_SLOT = -1
# Values checked at a time, which bounds the temporaries.
STRIP = 1 << 16


class MemberTally(NamedTuple):
    """What blocks add to the summary."""

    counts: UpdateCounts = UpdateCounts()
    # The cause of the first NaN that replaces a value, and the first member that overflows, in words.
    first_nan: str = ""
    first_overflow: str = ""


def _as_reals(array: Array) -> Array:
    flat = array.reshape(-1)
    return flat.view(np.finfo(flat.dtype).dtype) if flat.dtype.kind == "c" else flat


def _as_term(array: Array, output: DType, real: DType) -> Array:
    """The array made flat, in a dtype that the backend can add to such an output."""
    if output.kind == "c" and array.dtype.kind != "c":
        array = widen(array, real).astype(np.result_type(real, np.complex64))
    elif output.kind != "c" and not is_float(array.dtype):
        array = array.astype(real if is_float(output) else output, copy=False)
    return _as_reals(array)


def _strips(values: Array) -> Iterator[Array]:
    """The values in short strips, on the host, in a dtype that NumPy can compute with."""
    flat = values.reshape(-1)
    for start in range(0, len(flat), STRIP):
        strip = to_host(flat[start : start + STRIP])
        yield widen(strip, FLOAT32) if is_bfloat16(strip.dtype) else strip


def _count_nans(values: Array) -> int:
    """Counts NaNs in a flat host array. Its maximum shows quickly that there are none, as is usual."""
    if not is_float(values.dtype):
        return 0
    if values.itemsize > 2:
        has_any = np.isnan(values.max())
    else:
        # As integers, a NaN is larger than the infinity of its sign.
        infinity = 0x7C00 if values.dtype == FLOAT16 else 0x7F80
        has_any = values.view(np.int16).max() > infinity or values.view(np.uint16).max() > 0x8000 | infinity
    return sum(int(np.count_nonzero(np.isnan(strip))) for strip in _strips(values)) if has_any else 0


def _first_new_nan(output: Array, old: Array) -> int | None:
    """The first place in the flattened arrays where only the output has NaN."""
    for number, (now, before) in enumerate(zip(_strips(output), _strips(old), strict=True)):
        if (is_new := np.isnan(now) & ~np.isnan(before)).any():
            return number * STRIP + int(is_new.argmax())
    return None


def _count_wrapped(output: Array, value: Array, weight: float, base: Array | None) -> int:
    """Counts integers that wrapped around. They are off by their type's range, which even float32 shows."""
    if base is None and np.can_cast(value.dtype, output.dtype):
        return 0
    count, half_range = 0, 2.0 ** (8 * output.itemsize - 1)
    arrays = (output, value) if base is None else (output, value, base)
    for strips in zip(*map(_strips, arrays), strict=True):
        stored, term, *old = (strip.astype(FLOAT32) for strip in strips)
        count += int(np.count_nonzero(np.abs(sum(old, weight * term) - stored) > half_range))
    return count


def _uncrossed(member: Member, context: Context) -> Member:
    """Returns the member, with any input rechunked whose chunks lie across those of the others."""
    sources = list(member.sources())
    if not any(tensor.chunks or tensor.fortran for tensor in (member.sink, *sources)):
        return member
    from xentcli.engine.rechunk import uncrossed

    better = uncrossed(sources, member.sink, context.budget)
    if better == sources:
        return member
    return Member.of_sources(better, member.sink, member.start)._replace(is_kept=member.is_kept)


class MembersPass(Pass):
    name = "members"

    def __init__(self, context: Context, formula: Formula, members: list[Member]) -> None:
        self.backend, self.on_device = context.backend, context.has_device_arrays
        self.formula, self.as_given = formula, context.options.as_given
        self.input_bytes, remote = 0, False
        for member in members:
            read = member.sources_read(formula)
            remote |= member.sink.remote or read[0].remote
            self.input_bytes += prod(member.sink.shape) * sum(source.dtype.itemsize for source in read)
        block_bytes = context.budget.block_bytes(self.backend.block_bytes * (1 + remote), self.input_bytes)
        self.planner = MemberPlanner(formula, context.budget, block_bytes, self.backend.name == "sycl")
        self.members = [_uncrossed(member, context) for member in members]
        self._use(self.planner.plan_all(self.members))

    def _use(self, plans: list[MemberPlan]) -> None:
        self.plans, self.grids = plans, Grids(each.grid for each in plans)
        self.block_memory = max((each.memory for each in plans if each.grid.size), default=0)

    def use_block_shapes(self, shapes: list[Shape]) -> bool:
        triples = zip(self.members, self.plans, shapes, strict=True)
        self._use(
            [p if p.grid.step == step else self.planner.plan(member, step) for member, p, step in triples]
        )
        return True

    def merge(self, earlier: MemberTally, later: MemberTally) -> MemberTally:
        return MemberTally(
            earlier.counts.plus(later.counts),
            earlier.first_nan or later.first_nan,
            earlier.first_overflow or later.first_overflow,
        )

    def compute(self, number: int, space: Workspace) -> MemberTally:
        which, box = self.grids.locate(number)
        member = self.members[which]
        if member.is_kept:
            space.write(member.sink, box, self._read(member, 0, 0, box, space))
            return MemberTally()
        copied = self.formula.copied
        # A copy must be searched for NaNs too, which on a device takes the kernel.
        if copied is not None and member.source(copied).dtype == member.sink.dtype and not self.on_device:
            space.write(member.sink, box, output := self._read(member, copied, 0, box, space))
            counts, free_slot = UpdateCounts(nans=_count_nans(_as_reals(output))), "output"
        else:
            with space.writing(member.sink, box, "output") as output:
                counts = self._sum(member, self.plans[which], box, _as_reals(output), space)
            free_slot = "slot 0"
        searched = counts.nans and not self.as_given
        return MemberTally(
            counts,
            self._cause_of_new_nan(member, box, output, space, free_slot) if searched else "",
            f"{dtype_name(member.sink.dtype)} in {member.source(0).name}" if counts.overflowed else "",
        )

    def _cause_of_new_nan(self, member: Member, box: Box, output: Array, space: Workspace, slot: str) -> str:
        """Says where the block's first new NaN came from. Empty if the inputs had all its NaNs already."""

        def values(position: int) -> Array:
            source = member.source(position)
            return space.read(source, moved(box, member.start), "NaN", None, slot).reshape(-1)

        for position in self.formula.read if self.formula.is_merge else [0]:
            if (at := _first_new_nan(output, values(position))) is None:
                continue
            for other in self.formula.read:
                if np.isnan(next(_strips(values(other)[at : at + 1]))).any():
                    return f"{member.source(other).name} holds NaN"
            return f"an infinity meets another value in {member.source(0).name}"
        return ""

    def _read(self, member: Member, position: int, slot: int, box: Box, space: Workspace) -> Array:
        source, within = member.source(position), moved(box, member.start)
        # Under its role, a source keeps its last decoded chunk or its position in a compressed stream.
        # Chunks are large, so chunked inputs share a role for each slot. Streams get one role each.
        role = f"slot {slot}" if source.chunks else f"input {position}"
        return space.read(source, within, role, within, f"slot {slot}")

    def _sum(
        self, member: Member, plan: MemberPlan, box: Box, output: Array, space: Workspace
    ) -> UpdateCounts:
        formula, at_once, dtype = self.formula, self.planner.at_once, member.sink.dtype
        real, compensated = plan.real, plan.compensated
        base = _as_reals(self._read(member, 0, BASE_SLOT, box, space)) if formula.on_base else None
        shared = Terms(real, (), (), base, formula.on_base and formula.mixes, formula.divisor, compensated)
        if dtype.kind in "iu" and not self.as_given:
            ((position, weight),) = formula.terms
            value = self._read(member, position, 0, box, space)
            terms = shared._replace(values=[_as_term(value, dtype, real)], weights=[weight])
            self.backend.update(terms, output)
            return UpdateCounts(overflowed=_count_wrapped(output, value, weight, base))
        sums = None
        for first in range(0, len(formula.terms), at_once):
            positions, weights = zip(*formula.terms[first : first + at_once], strict=True)
            last = first + at_once >= len(formula.terms)
            if sums is None and not last:
                shape = (len(output) * sums_per_value(compensated),)
                sums = self.backend.empty(shape, real) if self.on_device else space.take("sums", shape, real)
            values = [
                _as_term(self._read(member, position, slot, box, space), dtype, real)
                for slot, position in enumerate(positions)
            ]
            terms = shared._replace(
                values=values, weights=weights, earlier=sums if first else None, last=last
            )
            counts = self.backend.update(terms, output if last else sums)
            # Free these before the next are read, since a mapped input holds pages and a descriptor.
            del values, terms
        return counts
