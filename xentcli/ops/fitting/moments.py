"""What a fit learns in its first pass: the weight of each class, and the features' mean and covariance.

Each row is weighted by its *mass*, the sum over the classes of its weighted and smoothed labels.
"""

from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

import numpy as np

from xentcli.backends.products.protocol import Span
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.errors import BadInputError
from xentcli.ops.inputs.labels import refusal
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import without
from xentcli.stores.protocol import Source

FEATURES = "features"
VALUES_AT_ONCE = 1 << 16
# Past this many covariances, the features are cut into groups, and only those within a group are kept.
MOST_PRODUCTS = 1 << 22
# Covariances only guide the steps, so a sample of this many rows for each feature of a group will do.
SAMPLED_ROWS_PER_FEATURE, LEAST_SAMPLED_ROWS = 32, 4096
# Products of integers up to 2**18 sum exactly over a band, so no BLAS or thread count changes them.
LARGEST_INTEGER = 1 << 18
GOLDEN_RATIO = 1.618033988749895


def feature_groups(width: int) -> list[Span]:
    count = min(width, ceil(width * width / MOST_PRODUCTS))
    return spans((0, width), ceil(width / count))


class Moments(NamedTuple):
    """Sums over the rows that count, in float64."""

    # The sum of the sample weights; and for each class, the sum of weight * label.
    weight: Array
    labels: Array
    mass: Array
    # For each feature x, the sums of mass * x and of mass * x^2.
    first: Array
    squares: Array
    # For each feature x and each y in its group, an estimate of the sum of mass * x * y.
    products: Array


class MomentSums(Statistic[Moments]):
    name = "moments"

    def __init__(self, sources: list[Source], rows: int, classes: int, class_weights: Array | None) -> None:
        self.sources, self.groups = sources, feature_groups(sources[0].shape[-1])
        self.class_weights = np.broadcast_to(1.0, classes) if class_weights is None else class_weights
        self.sampled = max(LEAST_SAMPLED_ROWS, SAMPLED_ROWS_PER_FEATURE * self.groups[0][1]) / rows
        if class_weights is not None:
            _refuse_negative(class_weights)

    def thread_bytes(self, rows: int) -> int:
        """The memory for a band of `rows`: the sample as stored and as widened, and one result."""
        width, group = self.sources[0].shape[-1], self.groups[0][1]
        at_once = min(VALUES_AT_ONCE, rows * max(width, len(self.class_weights)))
        return 14 * ceil(min(1, self.sampled) * rows) * group + 8 * (width * group + 3 * at_once)

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        """Sums a tile of dense labels: for each class, and for each row with the class weights."""
        if "labels" not in tiles:
            return
        live, weights = _live_weights(band)
        by_class, by_row = band.notes.setdefault(self.name, ([], np.zeros(len(live))))
        tile, first = to_host(tiles["labels"]).reshape(band.rows, -1), sum(map(len, by_class))
        by_class.append(np.zeros(width := tile.shape[1]))
        for part in _parts(len(live), width):
            _refuse_negative(labels := widen(tile[live[part]], FLOAT64))
            by_class[-1] += np.einsum("i,ic->c", weights[part], labels)
            by_row[part] += (labels * self.class_weights[first : first + width]).sum(axis=1)

    @np.errstate(all="ignore")
    def of(self, band: Band) -> Moments | None:
        (live, weights), smoothing = _live_weights(band), band.math.smoothing
        _refuse_negative(weights)
        if band.labels is None:
            by_class, by_row = band.notes.pop(self.name)
            labels = np.concatenate(by_class)
        else:
            classes = band.column("label")[live].astype(np.intp)
            labels, by_row = np.bincount(classes, weights, band.math.classes), self.class_weights[classes]
        masses = weights * ((1 - smoothing) * by_row + smoothing * self.class_weights.mean())
        live, masses = live[masses > 0], masses[masses > 0]
        if not len(live):
            return None
        features = features_of(band, self.sources)
        first, squares = np.zeros((2, features.shape[1]))
        for part in _parts(len(live), len(first)):
            values = widen(features[live[part]], FLOAT64)
            first += np.einsum("i,ij->j", masses[part], values)
            squares += np.einsum("i,ij->j", masses[part], np.square(values, out=values))
        products = self._products(features, live, masses, first / masses.sum())
        weight, mass = weights.sum(keepdims=True), masses.sum(keepdims=True)
        return Moments(weight, labels, mass, first, squares, products)

    def _products(self, features: Array, live: Array, masses: Array, mean: Array) -> Array:
        # Evenly spread, but with a jitter, since labels and positions often repeat with a period.
        steps = np.arange(count := min(len(live), ceil(self.sampled * len(features))))
        picks = ((steps + steps * GOLDEN_RATIO % 1) * len(live) / count).astype(np.intp)
        roots = np.sqrt(masses[picks] * (masses.sum() / masses[picks].sum()))
        products = np.zeros((len(mean), self.groups[0][1]))
        for start, stop in self.groups:
            sample = widen(features[live[picks], start:stop], FLOAT64)
            sample -= mean[start:stop]
            sample *= roots[:, None]
            units = np.maximum(sample.max(axis=0), -sample.min(axis=0)).clip(1e-150) / LARGEST_INTEGER
            np.rint(np.divide(sample, units, out=sample), out=sample)
            own = np.matmul(sample.T, sample, out=products[start:stop, : stop - start])
            for part in _parts(*own.shape):
                own[part] *= np.outer(units[part], units)
                own[part] += np.outer(masses.sum() * mean[start:stop][part], mean[start:stop])
        return products


def _live_weights(band: Band) -> tuple[Array, Array]:
    """The numbers of the rows that count, and their sample weights."""
    live = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
    return live, np.ones(len(live)) if band.weights is None else to_host(band.weights)[live]


def _parts(rows: int, width: int) -> list[slice]:
    return [slice(*span) for span in spans((0, rows), max(1, VALUES_AT_ONCE // width))]


def _refuse_negative(values: Array) -> None:
    if (values < 0).any():
        raise BadInputError(
            f"a weight or a dense label is {values.min():g}, and with a negative one the objective may have "
            "no minimum; correct it"
        )


def features_of(band: Band, sources: list[Source]) -> Array:
    """Reads the band's features to the host, as `(rows, width)`."""
    source = sources[band.piece]
    box = band.classes_box((0, source.shape[-1]))
    return to_host(band.space.read(source, box, FEATURES, None)).reshape(band.rows, -1)


class FiniteFeatures(Statistic[None]):
    """Refuses non-finite features, which show as a NaN loss under a head of zeros."""

    name = "finite_features"

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources

    def of(self, band: Band) -> None:
        if not band.totals.nonfinite:
            return
        features = features_of(band, self.sources)
        parts = (widen(features[part], FLOAT64) for part in _parts(*features.shape))
        bad = np.concatenate([~np.isfinite(part).all(axis=1) for part in parts])
        bad &= True if band.live is None else band.live
        if bad.any():
            problem = "row {position} has a feature that is not finite; correct it, or leave the row out"
            raise refusal(self.sources[band.piece], without(band.input_box, band.axis), bad, bad, problem)
        raise BadInputError("a label or a weight is not finite, or too large for float32; correct it")
