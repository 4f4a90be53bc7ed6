"""Features with their labels, and the passes that score a head on them."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, widen
from xentcli.engine.job import Passes
from xentcli.engine.plan import Budget, Grid, as_option, common_unit
from xentcli.errors import BadInputError, XentError
from xentcli.ops.context import Context
from xentcli.ops.fitting.moments import FEATURES, VALUES_AT_ONCE, FiniteFeatures, MomentSums
from xentcli.ops.inputs.opening import open_inputs, row_math
from xentcli.ops.inputs.pairing import LABELLING
from xentcli.ops.inputs.shapes import require_real
from xentcli.ops.logits.heads.opening import array_logits
from xentcli.ops.logits.heads.provider import projection_of
from xentcli.ops.passes.head_sums import sum_head_gradient
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.scores.cross_entropy import labelled_pieces, read_class_weights
from xentcli.ops.statistics.checks import AbsentChunks, LabelDistributions
from xentcli.ops.statistics.statistic import Statistic, Tally
from xentcli.options.fit import FitOptions
from xentcli.options.rows import MAX_CLASSES
from xentcli.stores.boxes import grown
from xentcli.stores.protocol import Source


class Layer(NamedTuple):
    """A head in memory."""

    weight: Array
    bias: Array


class Dataset:
    def __init__(self, options: FitOptions, context: Context, training: "Dataset | None" = None) -> None:
        """For validation rows, pass the `training` set, whose width and classes they must match."""
        self.options, self.context, self.is_training = options, context, training is None
        self.inputs = open_inputs(options, context, FEATURES, *LABELLING)
        first = self.inputs.pairings[0].sources
        for role, source in first.items():
            # An array in memory is named after its keyword.
            source.name = f"validation_{role}" if training and source.name == role else source.name
        self.name, self.width = first[FEATURES].name, first[FEATURES].shape[-1]
        self.labels_name = self.inputs.parts["labels"].name
        self.sources = [pairing.sources[FEATURES] for pairing in self.inputs.pairings]
        self.rows = sum(prod(source.shape[:-1]) for source in self.sources)
        if len(first[FEATURES].shape) < 2 or not self.rows * self.width:
            raise BadInputError(
                f"{self.name} has shape {first[FEATURES].shape}, but features are (rows, width); check it"
            )
        if training and self.width != training.width:
            raise BadInputError(
                f"{self.name} has width {self.width} but {training.name} has {training.width}; give "
                "features of the same model"
            )
        labels = [pairing.sources["labels"] for pairing in self.inputs.pairings]
        widths = [_label_width(*pair) for pair in zip(labels, self.sources, strict=True)]
        self.is_dense = widths[0] > 1
        self.classes: int = (training.classes if training else options.classes) or (
            widths[0] if self.is_dense else self._count_classes(labels)
        )
        if self.is_dense and widths[0] != self.classes:
            raise BadInputError(
                f"{labels[0].name} holds dense labels of {widths[0]} classes, but the head has "
                f"{self.classes}; check --classes and the labels"
            )
        self._planned: dict[DType, RowPass] = {}
        self.class_weights: Array | None = None

    def _count_classes(self, labels: list[Source]) -> int:
        """Returns the largest label plus 1. Invalid labels are refused later, with their position."""
        largest = 1.0
        for source in labels:
            unit = common_unit(source.shape, [source.chunks])
            grid = Grid(source.shape, grown(unit, source.shape, VALUES_AT_ONCE))
            for box in map(grid.box, range(grid.size)):
                found = widen(to_host(self.context.read_now(source, box, "labels")), FLOAT64)
                is_class = (found != self.options.ignore_index) & (found < MAX_CLASSES)
                largest = found.max(initial=largest, where=is_class)
        return int(largest) + 1

    def _plan(self, real: DType, memory: int) -> RowPass:
        """Plans a pass whose blocks depend on the shapes alone, so that no budget changes a sum."""
        options, context, pairings = self.options, self.context, self.inputs.pairings
        weight = np.broadcast_to(real.type(0), (self.classes, self.width))
        logits = array_logits(context, FEATURES, self.sources, weight, weight[:, 0])
        pieces = labelled_pieces(options, pairings, logits)
        if self.class_weights is None:
            self.class_weights = read_class_weights(options, context, logits[0])
        math = row_math(options, context, pieces[0])._replace(
            real=real,
            smoothing=options.label_smoothing,
            class_weights=None if self.class_weights is None else self.class_weights.astype(real),
        )
        reading = RowPass(context, pieces, math, {}, [])
        reading.demands = reading.demands._replace(budget=context.budget._replace(memory=max(1, memory)))
        is_summed = sum_head_gradient(reading)
        assert is_summed, "only an output can ask for other blocks"
        return reading

    def first_reading(self, name: str, held: int) -> RowPass:
        """Plans a pass that checks the rows. For training rows it also sums the moments and the gradient."""
        options, names, memory = self.options, self.inputs.names, self.context.budget.memory
        is_wide = FLOAT64 in (self.sources[0].dtype, self.context.output_dtype(FLOAT32))
        # Planned with the smallest bands, so that the --memory which an error names is then enough.
        reading = self._plan(FLOAT64 if is_wide else FLOAT32, memory=1)
        statistics: list[Statistic[Any]] = [] if options.missing else [AbsentChunks(names(FEATURES))]
        statistics += [FiniteFeatures(self.sources)]
        statistics += [LabelDistributions(names("labels"))] if self.is_dense and not options.as_given else []
        if self.is_training:
            moments = MomentSums(self.sources, self.rows, self.classes, self.class_weights)
            statistics += [moments, *reading.statistics.named]
            reading.block_memory += moments.thread_bytes(max(prod(cut.band) for cut in reading.cuts))
            reading.run_ahead = 1
        if (needed := held + reading.block_memory) > memory:
            size = as_option(needed)[1]
            raise XentError(
                f"--memory is too small to fit {self.classes:,} classes to {self.width:,} features, which "
                f"needs {size}; use --memory {size}, or check that the labels are class numbers from 0"
            )
        return _beside(reading.without_outputs(name, statistics), held, self.context.budget)

    def reading(self, name: str, real: DType, held: int) -> RowPass:
        """Plans a pass for the loss and its gradient in dtype `real`, while the job holds `held` bytes."""
        if real not in self._planned:
            budget = self.context.budget
            self._planned[real] = _beside(self._plan(real, budget.memory - held), held, budget)
        return self._planned[real].without_outputs(name, self._planned[real].statistics.named)

    def scored(self, reading: RowPass, head: Layer) -> Passes[Tally]:
        """Runs `reading` with that head, and returns its tally."""
        weight, bias = (part.astype(reading.math.real, copy=False) for part in head)
        projection_of(reading.pieces[0].logits).replace_head(weight, bias)
        tally: Tally | None = yield reading
        if tally is None or tally["totals"].ignored == sum(reading.visited):
            raise BadInputError(f"no row of {self.name} counts; check the labels, masks and weights")
        return tally | {"rows": sum(reading.visited) - tally["totals"].ignored}


def _beside(reading: RowPass, held: int, budget: Budget) -> RowPass:
    """Adds a share of the `held` bytes to each block's memory, so that only as many threads run as fit."""
    reading.block_memory += held // budget._replace(memory=budget.memory - held).workers(reading.block_memory)
    return reading


def _label_width(labels: Source, features: Source) -> int:
    """Returns the number of classes if the labels are dense, else 1."""
    require_real(labels)
    row_shape = features.shape[:-1]
    if labels.shape == row_shape or labels.shape[:-1] == row_shape:
        return 1 if labels.shape == row_shape else labels.shape[-1]
    remedy = "check that they belong together"
    if labels.shape == (*row_shape[:-1], row_shape[-1] + 1):
        remedy = "give as many labels as positions, and use --shift"
    raise BadInputError(
        f"{labels.name} has shape {labels.shape}, but {features.name} of shape {features.shape} needs a "
        f"label for each row, {row_shape}, or an axis of classes after those for dense labels; {remedy}"
    )
