"""The options of the commands that work on checkpoints."""

from collections.abc import Iterator

from xentcli.options import values
from xentcli.options.common import LAYOUT_OPTIONS, Options
from xentcli.options.option import argument, choice, flag, many, required, tensor_output, value
from xentcli.tensors import Tensor


class UpdateOptions(Options):
    command = "update"

    params = argument(values.tensor)
    update = argument(values.tensor)
    op = required(choice(("assign", "add", "sub", "lerp"), "What to do with UPDATE. Required.", None))
    output = tensor_output("Write the new params.")
    in_place = flag("Replace PARAMS, in one step.")
    scale = value(values.number(), "S", "Multiply the step by S. Required for lerp.", 1.0)
    exclude = many(values.text, "GLOB", "Keep these members unchanged.")
    strip_prefix = many(values.text, "P", "Match member names without this prefix.")

    @property
    def rewritten(self) -> Tensor | None:
        return self.params if self.in_place else None

    def conflicts(self) -> Iterator[str]:
        if self.in_place == (self.output is not None):
            yield "update needs either -o or --in-place, and not both"
        if self.op == "lerp" and not self.is_given("scale"):
            yield "--op lerp needs --scale, the share of UPDATE in the result"
        for name in filter(self.is_given, LAYOUT_OPTIONS if self.in_place else ()):
            yield f"--in-place keeps the layout of PARAMS; drop {self.declared()[name].spelling}, or use -o"
