"""The first passes that loss and compare share. Each is imported only if it is wanted."""

from xentcli.dtypes import Array
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.procedure import FirstPass
from xentcli.options.rows import ScoreOptions


def score_passes(
    options: ScoreOptions, operands: list[Operands], class_weights: Array | None = None
) -> list[FirstPass]:
    passes: list[FirstPass] = []
    labelling, has_top_k = operands[0].labelling, bool(operands[0].target.listed)
    are_sequences = options.shift or 1 < labelling.axis == len(labelling.shape) - 1
    if not options.as_given and ((options.shift and labelling.mask) or (has_top_k and are_sequences)):
        from xentcli.ops.first_passes.alignment import Alignment

        passes.append(Alignment())
    if options.reduction == "mean" and options.backprop is not None:
        from xentcli.ops.first_passes.total_weight import TotalWeight

        passes.append(TotalWeight(class_weights))
    return passes
