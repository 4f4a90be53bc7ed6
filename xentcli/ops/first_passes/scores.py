"""The first passes that loss and compare share. Each is imported only if it is wanted."""

from xentcli.dtypes import Array
from xentcli.ops.rows.opening import Inputs
from xentcli.ops.rows.procedure import FirstPass
from xentcli.options.rows import ScoreOptions


def score_passes(
    options: ScoreOptions, inputs: Inputs, class_weights: Array | None = None
) -> list[FirstPass]:
    passes: list[FirstPass] = []
    if options.shift and "mask" in inputs.parts:
        from xentcli.ops.first_passes.shifted_mask import ShiftedMask

        passes.append(ShiftedMask(inputs.parts["mask"].name))
    if options.reduction == "mean" and options.backprop is not None:
        from xentcli.ops.first_passes.total_weight import TotalWeight

        passes.append(TotalWeight(class_weights))
    return passes
