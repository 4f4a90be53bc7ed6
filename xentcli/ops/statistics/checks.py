"""Refusals of inputs whose values show that they hold something else than the job takes them for.

Each check is a statistic, so it sees every band, and refuses as soon as the evidence is enough.
"""

from collections.abc import Iterator, Mapping
from math import lgamma, log
from typing import Any

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError, doubt_error
from xentcli.ops.inputs.shapes import NO_SIGMOID
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.options.rows import RowOptions

# A tile's first values settle each check for real logits. Only other inputs are looked at in full.
FIRST_VALUES, VALUES_AT_ONCE = 16, 1 << 18
# How far rounding may take a probability out of [0, 1], or a row's sum from 1.
SLACK = 0.02
# This many different rows of probabilities, or one-hot rows, cannot be a coincidence.
ENOUGH_ROWS = 64
# Sorted rows are refused only if unsorted ones would be in order less often than this.
CHANCE = 1e-6


def logit_checks(
    options: RowOptions, logits: list[Provider], names: Mapping[str, str]
) -> list[Statistic[Any]]:
    """Returns the checks for any row job. `names` maps each role with logits or a top k to its name."""
    checks: list[Statistic[Any]] = [] if options.missing else [AbsentChunks(names)]
    if options.as_given:
        return checks
    stored = options.without_head({each.role: names[each.role] for each in logits})
    if not options.from_probs:
        return [*checks, LikeProbabilities(stored)]
    # Rows of integers are proportions whatever their sum, and so is what --classes leaves of a row.
    whole = [each.role for each in logits if each.dtype.kind != "u" and each.classes == each.padded_classes]
    return [*checks, UnlikeProbabilities(stored, whole)]


class _Check(Statistic[dict[str, int]]):
    """A check's value counts the bands that showed each sign, under the key "ROLE SIGN"."""

    def __init__(self, names: Mapping[str, str]) -> None:
        """`names` maps each role to check to the name of its input."""
        self.names = names


def _first_values(tile: Array) -> list[float]:
    values: list[float] = widen(to_host(tile.reshape(-1)[:FIRST_VALUES]), FLOAT64).tolist()
    return values


def _in_parts(tile: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """The tile's rows in float64, some at a time, with their place in `(outer, inner)`.

    The first part is small, since it mostly settles a check.
    """
    outer, width, inner = tile.shape
    inner_step = max(1, min(inner, VALUES_AT_ONCE // width))
    step = max(1, VALUES_AT_ONCE // (width * inner_step))
    for first, last in [(0, 1), *spans((1, outer), step)]:
        for start, stop in spans((0, inner), inner_step):
            part = np.ascontiguousarray(to_host(tile[first:last, :, start:stop]))
            yield (slice(first, last), slice(start, stop)), widen(part, FLOAT64)


class AbsentChunks(_Check):
    """Refuses unwritten chunks, which read as the fill value and so are no model's output."""

    name = "absent_chunks"

    def of(self, band: Band) -> None:
        for role, source, holes in band.space.absent:
            is_head = role.endswith("head")
            if is_head or (role in self.names and band.counts_any_in(source, holes)):
                remedy = "" if is_head else ", or --missing skip to ignore their rows"
                raise BadInputError(
                    f"{source.name} lacks chunks{'' if is_head else ' in rows that count'}; check that it "
                    f"was written completely, or add --missing fill to read them as the fill value{remedy}"
                )


class LikeProbabilities(_Check):
    """Refuses logits whose rows lie in [0, 1] and sum to 1. A constant row is taken for padding."""

    name = "probabilities"

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        # For each role: each row's minimum, maximum and sum so far, or None once they prove to be logits.
        seen = band.notes.setdefault(self.name, {})
        for role in self.names:
            if role in seen and seen[role] is None:
                continue
            first, tile = _first_values(tiles[role]), tiles[role]
            row = first[:: tile.shape[2]][: tile.shape[1]]
            # Once a thread has met logits, only what begins like probabilities is worth a closer look.
            has_met_logits = band.space.memo.get(f"{role} holds logits")
            values = first if has_met_logits else row
            least, largest = min(values), max(values)
            is_outside = least < largest and (least < -SLACK or largest > 1 + SLACK)
            if is_outside or (has_met_logits and least == largest):
                seen[role] = None
            else:
                seen[role] = _with_tile(seen.get(role), tile)

    def of(self, band: Band) -> dict[str, int]:
        signs = []
        for role, found in band.notes.get(self.name, {}).items():
            largest = None if found is None else _largest_probabilities(found)
            if largest is None:
                band.space.memo[f"{role} holds logits"] = True
                signs.append(f"{role} logits")
            elif len(np.unique(largest[largest < 1][: 16 * ENOUGH_ROWS])) >= ENOUGH_ROWS:
                # This need not wait for the end, and finds one such file among files of logits.
                raise self._refusal(role)
            elif len(largest):
                signs.append(f"{role} fractions" if (largest < 1).any() else f"{role} one-hot")
        return dict.fromkeys(signs, 1)

    def report(self, value: dict[str, int] | None, findings: Findings) -> Summary:
        signs = value or {}
        for role in self.names:
            is_one_hot = f"{role} one-hot" in signs and findings.rows >= ENOUGH_ROWS
            if f"{role} logits" not in signs and (is_one_hot or f"{role} fractions" in signs):
                raise self._refusal(role)
        return {}

    def _refusal(self, role: str) -> BadInputError:
        return doubt_error(
            f"{self.names[role]} looks like probabilities, not logits; if it is, add --from-probs"
        )


@np.errstate(all="ignore")
def _with_tile(found: Array | None, tile: Array) -> Array | None:
    """The rows' least values, largest values and sums, with one more tile. None if they are logits."""
    if found is None:
        found = np.empty((3, tile.shape[0], tile.shape[2]), np.float32)
        found[0], found[1], found[2] = np.inf, -np.inf, 0
    for place, values in _in_parts(tile):
        least, largest, sums = values.min(axis=1), values.max(axis=1), values.sum(axis=1)
        if ((least < largest) & ((least < -SLACK) | (largest > 1 + SLACK))).any():
            return None
        before = found[:, *place]
        before[...] = np.minimum(least, before[0]), np.maximum(largest, before[1]), sums + before[2]
    return found


@np.errstate(all="ignore")
def _largest_probabilities(found: Array) -> Array | None:
    """Returns each non-constant row's maximum, from `_with_tile`'s result. None if any row is logits."""
    least, largest, sums = found[:, found[0] < found[1]]
    return None if ((least < -SLACK) | (largest > 1 + SLACK) | (abs(sums - 1) > SLACK)).any() else largest


class UnlikeProbabilities(_Check):
    """Under --from-probs, refuses sigmoids, whose rows do not sum to 1, and logits with negative values."""

    name = "no_probabilities"

    def __init__(self, names: Mapping[str, str], summing_to_one: list[str]) -> None:
        self.names, self.summing_to_one = names, summing_to_one

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        negative = [role for role in self.names if min(_first_values(tiles[role])) < -SLACK]
        band.notes.setdefault(self.name, []).extend(negative)

    def of(self, band: Band) -> None:
        # A negative value makes its row NaN, unless the row is ignored.
        for role in band.notes[self.name] if band.totals.nonfinite else ():
            raise doubt_error(
                f"{self.names[role]} holds negative values; if they are logits, drop --from-probs"
            )
        for role in self.summing_to_one:
            if band.totals.reference_improper if role == "reference" else band.totals.improper:
                raise doubt_error(
                    f"{self.names[role]} has rows whose sum is not 1, so --from-probs cannot take them for "
                    f"classes that exclude each other; check --axis. If they are sigmoids: {NO_SIGMOID}"
                )


class LabelDistributions(_Check):
    """Refuses dense labels unless each row is a distribution, or all 0 as padding."""

    name = "label_distributions"

    def of(self, band: Band) -> None:
        if band.totals.unnormalised:
            raise doubt_error(
                f"{self.names['labels']} has rows that hold negative values or whose sum is not 1; check "
                f"--axis, or use compare if they are a teacher's logits. If they are multi-hot: {NO_SIGMOID}"
            )


class SortedRows(_Check):
    """Refuses an input in which every row descends, as in the output of a top k."""

    name = "row_order"

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        # One rising row settles it, so a thread that has met one looks no further.
        signs = band.space.memo.setdefault(self.name, set())
        for role in self.names:
            for _, values in () if f"{role} rises" in signs else _in_parts(tiles[role]):
                if (values[:, 1:] > values[:, :-1]).any():
                    signs.add(f"{role} rises")
                    break
                if (values[:, 1:] < values[:, :-1]).any():
                    signs.add(f"{role} falls")

    def of(self, band: Band) -> dict[str, int]:
        return dict.fromkeys(band.space.memo[self.name], 1)

    def report(self, value: dict[str, int] | None, findings: Findings) -> Summary:
        classes, signs = findings.math.classes, value or {}
        names = [
            n for role, n in self.names.items() if f"{role} falls" in signs and f"{role} rises" not in signs
        ]
        # With two or three classes, an imbalanced classifier would look just the same.
        if names and classes > 3 and findings.rows * lgamma(classes + 1) > -log(CHANCE):
            raise doubt_error(
                f"every row of {' and '.join(dict.fromkeys(names))} is sorted, as in a top k, whose places "
                "are not classes; give the candidate's full logits, and the reference's classes with "
                "--reference-indices"
            )
        return {}
