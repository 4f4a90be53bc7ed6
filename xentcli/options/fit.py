"""The options of fit."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Self

from xentcli.options import values
from xentcli.options.common import Options
from xentcli.options.option import (
    HelpGroup,
    Option,
    argument,
    choice,
    flag,
    picture,
    tensor_input,
    tensor_output,
    value,
)
from xentcli.options.rows import COUNT, POSITIVE, LossOptions

# These options weigh or drop training rows, and do not apply to the validation rows.
WEIGHING = ("mask", "label_mask", "sample_weights", "class_weights", "label_smoothing")


def _penalties(given: Any) -> tuple[float, ...]:
    """Parses --l2, and drops repeated values."""
    return tuple(dict.fromkeys(values.listed(POSITIVE, "a number above 0, or several: 100,10,1")(given)))


class FitOptions(LossOptions):
    """A fit opens its rows as loss does. The options of loss that it does not offer keep their defaults."""

    command = "fit"

    features = argument()
    labels = argument()
    output = tensor_output("Write the head, as a safetensors file or a Zarr group. Required.")
    l2 = value(_penalties, "L", "Add L / 2 * sum(weight^2). Of a list, keep the best.  [default: 1]", (1.0,))
    no_bias = flag("Keep the bias at 0.")
    validation_features = tensor_input("Score the head on these rows too.")
    validation_labels = tensor_input("The labels of those rows.")
    max_passes = value(values.integer(2), "N", "Read FEATURES at most N times for each L.", None)
    classes = value(COUNT, "N", "The number of classes.  [default: the largest label + 1]", None)

    _rows = HelpGroup.ROWS
    missing = choice(("fill", "skip"), "Fill absent chunks of features, or skip their rows.", None)

    _reports = HelpGroup.REPORTS
    plot = picture("Draw the objective by pass, and a sweep")

    _files = HelpGroup.FILES
    dtype = choice(("float32", "float64"), "The dtype of the head.", None)

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option[Any]]:
        offered = {*vars(cls), *vars(Options), "shift", "ignore_index", *WEIGHING}
        return {name: option for name, option in super().declared().items() if name in offered}

    @property
    def has_head(self) -> bool:
        return True

    def of_training(self) -> Self:
        """The options with which the training rows are opened, without any output."""
        return self.replace(output=None, plot=None, axis=-1)

    def of_validation(self) -> Self:
        given = {"features": self.validation_features, "labels": self.validation_labels}
        return self.of_training().replace(**dict.fromkeys(WEIGHING), **given)

    def conflicts(self) -> Iterator[str]:
        if self.output is None:
            yield "fit needs -o, to say where the head goes, as in head.safetensors"
        if (self.validation_features is None) != (self.validation_labels is None):
            yield "--validation-features and --validation-labels go together; give both"
        if len(self.l2) > 1 and self.validation_features is None:
            yield "to choose among several values of --l2, add --validation-features and --validation-labels"
        if self.classes == 1:
            yield "--classes 1 leaves nothing to tell apart; a binary head has 2"
