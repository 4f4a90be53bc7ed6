"""Fitting a linear head to stored features. docs/fit.md describes the method."""

import threading
from functools import cache
from math import inf, prod
from typing import NamedTuple, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from xentcli.dtypes import FLOAT32, FLOAT64, DType
from xentcli.engine.job import Milestone, Passes, Summary
from xentcli.errors import BadInputError
from xentcli.ops.context import Context, Plan
from xentcli.ops.fitting.dataset import Dataset, Layer
from xentcli.ops.fitting.moments import feature_groups
from xentcli.ops.fitting.objective import Objective, Point
from xentcli.ops.fitting.search import TOLERANCE, Search, remembered_steps
from xentcli.ops.inputs.pairing import refuse_patterns
from xentcli.ops.scores.shared import passes_before_scoring
from xentcli.ops.statistics.statistic import Tally
from xentcli.ops.wording import finite
from xentcli.options.fit import FitOptions
from xentcli.stores.boxes import grown, whole
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Sink, Wanted

VALIDATION_KEYS = ("validation_loss_mean", "validation_accuracy")
FAIL_IF_KEYS = {
    **dict.fromkeys(("rows", "classes", "features", "l2", "objective", "loss_mean", "accuracy", "passes")),
    "converged": None,
    **dict.fromkeys(VALIDATION_KEYS, "validation_features"),
}
# Temporary arrays: head-sized ones during a step, and covariance matrices while they are factored.
WORKING_VECTORS, WORKING_MATRICES = 10, 6

_blas_lock = threading.Lock()
_thread_pools = cache(ThreadpoolController)


class Sweep(NamedTuple):
    """All that the passes so far have found, which is what the journal keeps of them."""

    search: Search
    # The figures for each finished --l2 value, and the head of the best fit.
    fits: list[Summary]
    best: Layer | None
    # For --plot: entries of (l2, pass, objective).
    curve: list[list[float]]

    @property
    def passes(self) -> int:
        return self.search.passes + sum(int(fit["passes"]) for fit in self.fits)


def plan(options: FitOptions, context: Context) -> Plan:
    fit = Fit(options, context)
    return fit.survey, _on_one_blas_thread(fit.passes())


def _on_one_blas_thread(passes: Passes[Summary]) -> Passes[Summary]:
    """Limits the BLAS to one thread between passes, since its thread count changes the order of sums."""
    result = None
    while True:
        with _blas_lock, _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            try:
                work = passes.send(result)
            except StopIteration as end:
                return cast(Summary, end.value)
        result = yield work


class Fit:
    def __init__(self, options: FitOptions, context: Context) -> None:
        self.options, self.context, self.dtype = options, context, context.output_dtype(FLOAT32)
        self.training = training = Dataset(options.of_training(), context)
        has_validation = options.validation_features is not None
        self.validation = Dataset(options.of_validation(), context, training) if has_validation else None
        self.held = _optimiser_bytes(training, is_url(str(options.output)))
        self.survey = training.first_reading("pass 1", self.held)
        if self.validation:
            self.check = self.validation.first_reading("checking the validation rows", self.held)
        self.sinks = _open_head(training, self.dtype, context)
        if options.plot is not None:
            from xentcli.ops.statistics.plot import Picture

            self.picture = Picture(options.plot)
            context.stage(options.plot, self.picture)

    def passes(self) -> Passes[Summary]:
        self.survey.math = yield from passes_before_scoring(self.options, self.survey, self.context)
        self.objective = objective = yield from self._surveyed()
        # The largest penalty is the quickest to fit, and each later fit starts where the last one ended.
        penalties = sorted(self.options.l2, reverse=True)
        in_float64 = objective.needs_float64 or self.survey.math.real == FLOAT64
        sweep = Sweep(Search(penalties[0], objective.start(), in_float64, passes=1), [], None, [])
        while True:
            sweep = yield Milestone(sweep)
            search = sweep.search
            goes_on = not search.has_converged(objective)
            # A head that is written in a narrower type takes one more pass, to score it.
            passes_left = (self.options.max_passes or inf) - search.passes - (search.real != self.dtype)
            if goes_on and not search.is_stuck and passes_left > 0:
                sweep = yield from self._stepped(sweep)
            elif goes_on and not search.in_float64 and passes_left > 2:
                sweep = sweep._replace(search=search.again_in_float64())
            else:
                sweep = yield from self._finished(sweep)
                if len(sweep.fits) == len(penalties):
                    return self._written(sweep)
                l2 = penalties[len(sweep.fits)]
                sweep = sweep._replace(search=Search(l2, search.point, search.in_float64))

    def _surveyed(self) -> Passes[Objective]:
        """Checks all the rows by scoring them with a head of zeros, and builds the objective."""
        data = self.training
        zeros = Layer(np.zeros((data.classes, data.width), self.dtype), np.zeros(data.classes, self.dtype))
        if self.validation:
            self._doubt_padding((yield from self.validation.scored(self.check, zeros)))
        objective = Objective(data, (yield from data.scored(self.survey, zeros)))
        if count := len(absent := objective.absent):
            listed = ", ".join(map(str, absent[:5])) + (f" and {count - 5:,} more" if count > 5 else "")
            result = "; such a class gets weights of 0 and a bias of -inf" if objective.has_bias else ""
            self.context.warn(f"{data.labels_name} gives no weight to class {listed}{result}")
        return objective

    def _doubt_padding(self, validation: Tally) -> None:
        """Masks cover only the training rows, so validation padding must have the ignored label."""
        options, shapes = self.options, [piece.shape for piece in self.check.pieces]
        is_masked = options.mask is not None or options.label_mask is not None
        last_rows = sum(prod(shape[:-2]) for shape in shapes) if options.shift else 0
        if is_masked and len(shapes[0]) > 2 and validation["totals"].ignored <= last_rows:
            self.context.doubt(
                "the training sequences have a mask, but every validation row would count; give its padding "
                f"the label {options.ignore_index} in --validation-labels"
            )

    def _stepped(self, sweep: Sweep) -> Passes[Sweep]:
        search, objective = sweep.search, self.objective
        found = yield from self._visited(sweep, objective.head(search.trial(objective), search.real))
        sweep = sweep._replace(search=search.after(found, objective))
        line = [search.l2, sweep.passes, objective.reported(sweep.search.point, search.l2)]
        return sweep._replace(curve=[*sweep.curve, line]) if self.options.plot else sweep

    def _visited(self, sweep: Sweep, head: Layer) -> Passes[Point]:
        """Scores `head` in one pass over the features. The pass's name shows the progress so far."""
        search, name = sweep.search, f"pass {sweep.passes + 1}"
        name += f", l2 {search.l2:g}" if len(self.options.l2) > 1 else ""
        if search.point.slope is not None:
            name += f", objective {self.objective.reported(search.point, search.l2):.6g}"
        tally = yield from self.training.scored(self.training.reading(name, search.real, self.held), head)
        return self.objective.point(head, tally)

    def _finished(self, sweep: Sweep) -> Passes[Sweep]:
        """Scores the head as it would be written, and keeps it if it is the best so far."""
        search, objective = sweep.search, self.objective
        point, passes, name = search.point, search.passes, self.training.name
        head, least = objective.head(point.parameters, self.dtype), search.least(objective)
        if point.slope is None or search.real != self.dtype:
            point, passes = (yield from self._visited(sweep, head)), passes + 1
        converged = objective.value(point, search.l2) <= (1 + TOLERANCE) * least
        if not converged and self.options.max_passes is None:
            if objective.value(search.point, search.l2) <= (1 + TOLERANCE) * least:
                raise BadInputError(
                    f"rounding the head to float32 spoils its fit to {name}; centre the features, or add "
                    "--dtype float64"
                )
            raise BadInputError(
                f"after {passes} passes with --l2 {search.l2:g}, the fit to {name} cannot be shown to be "
                "within 1e-4 of its minimum; raise --l2, scale the features to about 1, or accept a head "
                "that may fall short with --max-passes"
            )
        fit = {
            "l2": search.l2,
            "objective": finite(objective.reported(point, search.l2)),
            "loss_mean": finite(point.loss / objective.weight_sum),
            "accuracy": None if self.training.is_dense else point.accuracy,
            "passes": passes,
            "converged": converged,
        } | (yield from self._validated(head, search))
        fits = [*sweep.fits, fit]
        return sweep._replace(fits=fits, best=head if _best(fits) is fit else sweep.best)

    def _validated(self, head: Layer, search: Search) -> Passes[Summary]:
        if (data := self.validation) is None:
            return dict.fromkeys(VALIDATION_KEYS)
        real = max(search.real, self.check.math.real)
        reading = data.reading(f"validating l2 {search.l2:g}", real, self.held)
        tally = yield from data.scored(reading.without_outputs(reading.name, []), head)
        totals = tally["totals"]
        return {
            "validation_loss_mean": finite(totals.value_sum / (totals.dense_weight_sum or tally["rows"])),
            "validation_accuracy": None if data.is_dense else totals.matches / tally["rows"],
        }

    def _written(self, sweep: Sweep) -> Summary:
        data, best, space = self.training, _best(sweep.fits), self.context.space
        assert sweep.best is not None
        if self.validation and best["validation_loss_mean"] is None:
            self.context.warn(
                f"the loss on {self.validation.name} is infinite; look for labels of classes with no weight"
            )
        if not (best["converged"] or sweep.best.weight.any()):
            self.context.warn("no step has improved the head, so its weights are all 0; raise --max-passes")
        for name, values in sweep.best._asdict().items():
            with space.writing(self.sinks[name], whole(values.shape), name) as output:
                output[...] = values
        fits = sorted(sweep.fits, key=lambda fit: self.options.l2.index(fit["l2"]))
        if self.options.plot is not None:
            self.picture.draw_fit(data.name, sweep.curve, fits, best["l2"])
        passes = sum(fit["passes"] for fit in fits)
        space.counts["bytes_read"] += (passes - 1) * self.survey.input_bytes
        sizes = {"rows": data.rows, "classes": data.classes, "features": data.width}
        return sizes | best | {"passes": passes, "sweep": [sizes | fit for fit in fits]}


def _best(fits: list[Summary]) -> Summary:
    """Picks the highest validation accuracy. Ties go to the lower loss, then to the first."""
    keys = [(fit["validation_accuracy"] or 0, fit["validation_loss_mean"]) for fit in fits]
    ranks = [(-accuracy, inf if loss is None else loss) for accuracy, loss in keys]
    return fits[ranks.index(min(ranks))]


def _optimiser_bytes(data: Dataset, is_remote: bool) -> int:
    """The most bytes that a fit holds besides its passes' blocks."""
    parameters, group = data.classes * (data.width + 1), feature_groups(data.width)[0][1]
    vector, products = 8 * parameters, 8 * data.width * group
    history = max(2 * remembered_steps(parameters, real) * real.itemsize for real in (FLOAT32, FLOAT64))
    # The first pass's result, a point with its slope, the best head, the steps, and a pass under way.
    journalled = products + 5 * vector + history * parameters
    # The journal takes a copy, and another to send to an object store. No step is made meanwhile.
    stepping = journalled + products + max((1 + is_remote) * journalled, WORKING_VECTORS * vector + products)
    return max(stepping, 4 * products + WORKING_MATRICES * 8 * group * group)


def _open_head(data: Dataset, dtype: DType, context: Context) -> dict[str, Sink]:
    place, wanted = context.results["output"], {}
    refuse_patterns("the head", [place])
    for name, shape in {"weight": (data.classes, data.width), "bias": (data.classes,)}.items():
        like = ArraySource(name, np.broadcast_to(np.int8(0), shape))
        chunks = grown((1,) * len(shape), shape, context.chunk_bytes // dtype.itemsize)
        wanted[name] = Wanted(shape, dtype, like, tuple(range(len(shape))), chunks)
    context.layout = context.layout._replace(mixed_ranks=True)
    return context.sinks_for("output", place, wanted)
