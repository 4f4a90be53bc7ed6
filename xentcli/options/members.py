"""The options of the commands that work on checkpoints."""

import os
from collections.abc import Iterator
from typing import Any

from xentcli.options import values
from xentcli.options.common import LAYOUT_OPTIONS, Options
from xentcli.options.option import argument, choice, flag, many, several, tensor_input, tensor_output, value
from xentcli.tensors import Tensor

MOST_INPUTS = 1000
# The least and greatest magnitude of a weight. A compensated sum has room for these (backends/terms.py).
WEIGHT_RANGE = (1e-30, 1e30)


def _tensors(given: Any) -> values.Tensors:
    if isinstance(given, str | os.PathLike):
        given = [given]
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("a list of arrays or paths, or a pattern")
    return values.Tensors(map(values.tensor, given))


def _weight(given: Any) -> float:
    least, most = WEIGHT_RANGE
    if 0 < abs(weight := values.number(-most, most)(given)) < least:
        raise ValueError
    return weight


_weights = values.listed(
    _weight, "numbers such as 0.5,0.3,0.2, each 0 or of a size from {:g} to {:g}".format(*WEIGHT_RANGE)
)


class MemberOptions(Options):
    output = tensor_output("Write the result.")
    exclude = many(values.text, "GLOB", "Keep these members unchanged.")
    strip_prefix = many(values.text, "P", "Match member names without this prefix.")


class UpdateOptions(MemberOptions):
    command = "update"

    params = argument()
    update = argument()
    op = choice(("assign", "add", "sub", "lerp"), "What to do with UPDATE. Required.", "")
    in_place = flag("Replace PARAMS, in one step.")
    scale = value(values.number(), "S", "Multiply the step by S. Required for lerp.", 1.0)

    @property
    def rewritten(self) -> Tensor | None:
        return self.params if self.in_place else None

    def conflicts(self) -> Iterator[str]:
        if not self.op:
            yield f"update needs --op {UpdateOptions.op.metavar}"
        if self.in_place == (self.output is not None):
            yield "update needs either -o or --in-place, and not both"
        if self.op == "lerp" and not self.is_given("scale"):
            yield "--op lerp needs --scale, the share of UPDATE in the result"
        for name in filter(self.is_given, LAYOUT_OPTIONS if self.in_place else ()):
            yield f"--in-place keeps the layout of PARAMS; drop {self.declared()[name].spelling}, or use -o"


class MergeOptions(MemberOptions):
    command = "merge"

    inputs = several(argument(), _tensors)
    weights = value(_weights, "0.5,0.3,0.2", "One for each input.  [default: 1 / N each]", None)
    base = tensor_input("Add the inputs' weighted differences from this checkpoint to it.")

    def conflicts(self) -> Iterator[str]:
        if self.output is None:
            yield "merge needs -o, to say where the result goes"
        if self.weights and not any(self.weights) and self.base is None:
            yield "--weights are all 0, which leaves nothing to merge; give an input a weight"
