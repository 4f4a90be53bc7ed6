"""Softmax, log-softmax, top-k and argmax."""

from math import inf

import numpy as np

from xentcli.dtypes import BYTE, FLOAT32, DType, is_float
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.operation import Procedure
from xentcli.ops.rows.labels import Labelling
from xentcli.ops.rows.opening import Operands, open_inputs, open_logits, require_top_k, row_math, value_dtype
from xentcli.ops.rows.outputs import PROBABILITIES, TOP_CLASSES, TOP_VALUES, RowOutput, column_outputs
from xentcli.ops.rows.procedure import RowJob, RowProcedure
from xentcli.ops.rows.providers import Provider
from xentcli.ops.rows.targets import Target
from xentcli.ops.statistics.checks import logit_checks
from xentcli.ops.statistics.faults import Faults
from xentcli.options.rows import SoftmaxOptions

NUMBERS = dict.fromkeys(("rows", "classes", "nonfinite"))


def _indices_dtype(options: SoftmaxOptions, logits: Provider) -> DType:
    dtype = np.dtype(options.indices_dtype)
    # The largest value is no class: it marks a non-finite row.
    if logits.classes > (most := np.iinfo(dtype).max):
        raise BadInputError(
            f"{logits.source.name} has {logits.classes:,} classes on axis {logits.axis}, but {dtype} holds "
            f"{most:,} beside its mark for a non-finite row; use a wider --indices-dtype, or check --axis"
        )
    return dtype


def plan(options: SoftmaxOptions, context: Context) -> Procedure:
    inputs = open_inputs(options, context, "logits")
    operands = [
        Operands(pairing, logits, Target(), Labelling(logits.shape, logits.axis))
        for pairing, logits in zip(
            inputs.pairings, open_logits(options, context, inputs, "logits"), strict=True
        )
    ]
    logits, top_k = operands[0].logits, options.top_k
    require_top_k(top_k, logits)

    as_stored = logits.dtype if is_float(logits.dtype) else FLOAT32
    dtype = BYTE if options.dtype == "uint8" else context.output_dtype(as_stored)
    indices_dtype = _indices_dtype(options, logits)
    outputs = column_outputs(options.write, value_dtype(context, logits))
    impossible = -inf if options.log else 0.0
    if top_k:
        outputs |= {
            "output": RowOutput(TOP_VALUES, dtype, top_k, impossible),
            "indices": RowOutput(TOP_CLASSES, indices_dtype, top_k),
        }
    else:
        outputs |= {
            "output": RowOutput(PROBABILITIES, dtype, logits.classes, impossible),
            "indices": RowOutput("predicted", indices_dtype),
        }

    math = row_math(options, context, Target(), logits)._replace(log=options.log)
    names = inputs.names("logits")
    statistics = [*logit_checks(options, [logits], names), Faults(names)]
    return RowProcedure(RowJob(operands, math, outputs, statistics, top_k=top_k or 0), context)
