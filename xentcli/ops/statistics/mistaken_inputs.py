"""Warnings for inputs that hold something else than the job takes them for."""

import weakref
from collections.abc import Iterator, Mapping
from math import lgamma, log
from typing import Any

import numpy as np

from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.shapes import NO_SIGMOID
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.simple_values import Flags
from xentcli.ops.wording import counted
from xentcli.placement import to_host

SAMPLED_ROWS, GLANCED_CLASSES, MOST_SAMPLED = 64, 256, 1 << 20
# How far rounding may take a probability out of [0, 1], or a row's sum from 1.
SLACK = 1e-2
# Sorted rows are told of only if unsorted ones would be in order less often than this.
CHANCE = 1e-6
_NO_SUMS = np.zeros((SAMPLED_ROWS, 1))


def _sampled(tile: Array) -> Array:
    """The tile's first rows."""
    inner = min(tile.shape[2], SAMPLED_ROWS)
    return tile[: max(1, min(SAMPLED_ROWS // inner, MOST_SAMPLED // (tile.shape[1] * inner))), :, :inner]


def _values(part: Array) -> Array:
    return widen(np.ascontiguousarray(to_host(part)), FLOAT64)


def _glance(band: Band, role: str, tile: Array) -> Array:
    """A few of the sampled values, which settle every check for real logits.

    Where the layout allows they are one run of memory, and all checks share them, so a device is asked once.
    """
    shown, values = band.notes.get(f"glance at {role}", (None, None))
    if shown is None or shown() is not tile:
        few = tile[:1, :GLANCED_CLASSES, :SAMPLED_ROWS] if tile.shape[1] > GLANCED_CLASSES else _sampled(tile)
        values = _values(few)
        band.notes[f"glance at {role}"] = weakref.ref(tile), values
    return values


class _Check(Statistic[Flags]):
    only_warns = True

    def __init__(self, names: Mapping[str, str]) -> None:
        """The name of each input to look at, by role. Each has a bit of the value, in this order."""
        self.names = names

    def from_json(self, stored: Any) -> Flags:
        return Flags(stored)

    def flags(self, holds: Mapping[str, bool]) -> Flags:
        return Flags(sum(1 << bit for bit, role in enumerate(self.names) if holds.get(role)))

    def flagged(self, value: Flags | None) -> list[str]:
        bits = 0 if value is None else value.bits
        return [name for bit, name in enumerate(self.names.values()) if bits >> bit & 1]


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= -SLACK and values.max() <= 1 + SLACK)


class LikeProbabilities(_Check):
    """The first rows lie in [0, 1] and sum to 1, as logits hardly ever do."""

    name = "like_probabilities"

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        if not band.is_first:
            return
        # By role, while it still looks so: the rows' sums so far, and whether any value is a fraction.
        seen = band.notes.setdefault(self.name, dict.fromkeys(self.names, (_NO_SUMS, False)))
        for role, (sums, has_fraction) in list(seen.items()):
            tile = tiles[role]
            if _are_probabilities(_glance(band, role, tile)) and _are_probabilities(
                values := _values(_sampled(tile))
            ):
                sums = sums[: len(values)] + values[: len(sums)].sum(axis=1)
                seen[role] = sums, has_fraction or bool(((values > 0) & (values < 1)).any())
            else:
                del seen[role]

    def of(self, band: Band) -> Flags:
        # Rows of zeros are taken for padding.
        seen = band.notes.get(self.name, {}).items()
        return self.flags(
            {role: some and ((abs(s - 1) < SLACK) | (s == 0)).all() for role, (s, some) in seen}
        )

    def report(self, value: Flags | None, findings: Findings) -> Summary:
        for name in self.flagged(value):
            findings.context.warn(f"{name} looks like probabilities, not logits; if it is, add --from-probs")
        return {}


class SortedRows(_Check):
    """Every row descends, as in the output of a top k.

    The low bits are set for inputs in which some row rises, and the high ones where some row falls.
    """

    name = "sorted_rows"

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        # One rising row settles it, so a thread that has met one looks no further.
        rises, falls = band.notes[self.name] = band.space.memo.setdefault(self.name, ({}, {}))
        for role in self.names:
            for values in () if rises.get(role) else _glance_then_all(band, role, tiles[role]):
                falls[role] = falls.get(role) or (values[:, 1:] < values[:, :-1]).any()
                rises[role] = (values[:, 1:] > values[:, :-1]).any()
                if rises[role]:
                    break

    def of(self, band: Band) -> Flags:
        rises, falls = map(self.flags, band.notes[self.name])
        return Flags(rises.bits | falls.bits << len(self.names))

    def report(self, value: Flags | None, findings: Findings) -> Summary:
        classes, bits = findings.math.classes, 0 if value is None else value.bits
        names = self.flagged(Flags(~bits & bits >> len(self.names)))
        # With two classes, a rare one that is never predicted would look just the same.
        if names and classes > 2 and findings.rows * lgamma(classes + 1) > -log(CHANCE):
            findings.context.warn(
                f"every row of {' and '.join(dict.fromkeys(names))} is sorted, as in a top k, whose places "
                "are not classes; give the candidate's full logits, and the reference's classes with "
                "--reference-indices"
            )
        return {}


def _glance_then_all(band: Band, role: str, tile: Array) -> Iterator[Array]:
    yield _glance(band, role, tile)
    outer, width, inner = tile.shape
    inner_step = max(1, min(inner, MOST_SAMPLED // width))
    for first, last in spans((0, outer), max(1, MOST_SAMPLED // (width * inner_step))):
        for start, stop in spans((0, inner), inner_step):
            yield _values(tile[first:last, :, start:stop])


class UnnormalisedLabels(_Check):
    """Dense labels whose rows do not sum to 1. The bit is set if the first of them hold negative values."""

    name = "unnormalised_labels"

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        if band.is_first and self.name not in band.notes:
            band.notes[self.name] = {
                role: bool((_values(_sampled(tiles[role])) < 0).any()) for role in self.names
            }

    def of(self, band: Band) -> Flags:
        return self.flags(band.notes.get(self.name, {}))

    def report(self, value: Flags | None, findings: Findings) -> Summary:
        if rows := findings.totals.unnormalised:
            if self.flagged(value):
                remedy = "they hold negative values, so if they are a teacher's logits, use compare"
            elif len(findings.pieces[0].shape) == 1 or findings.math.classes == 1:
                remedy = NO_SIGMOID
            else:
                remedy = "check the labels and --axis"
            (name,) = self.names.values()
            findings.context.warn(f"{name} has {counted(rows, 'row')} whose sum is not 1; {remedy}")
        return {}
