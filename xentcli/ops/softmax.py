"""Softmax, log-softmax, top-k and argmax."""

from math import inf

import numpy as np

from xentcli.backends.protocol import Tile, TiledRows
from xentcli.device_array import to_host
from xentcli.dtypes import BYTE, FLOAT32, INT32, DType, is_float
from xentcli.errors import BadInputError
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.labels import Labelling
from xentcli.ops.inputs.opening import open_inputs, open_logits, require_top_k, row_math, value_dtype
from xentcli.ops.logits.provider import Provider
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.outputs import TOP_CLASSES, TOP_VALUES, WIDE, RowOutput, column_outputs
from xentcli.ops.rows.piece import Piece, Target
from xentcli.ops.statistics.checks import logit_checks
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.totals import BadRows
from xentcli.options.rows import SoftmaxOptions

FAIL_IF_KEYS = dict.fromkeys(("rows", "classes", "nonfinite"))
# A logit and its class, in the kernels' heap and in their result.
TOP_ENTRY_BYTES = 20


def plan(options: SoftmaxOptions, context: Context) -> Plan:
    inputs = open_inputs(options, context, "logits")
    all_logits = open_logits(options, context, inputs, "logits")
    logits, names = all_logits[0], inputs.names("logits")
    require_top_k(options.top_k, logits)
    pieces = [
        Piece(pairing, [own], Target("none"), Labelling(own.shape, own.axis))
        for pairing, own in zip(inputs.pairings, all_logits, strict=True)
    ]
    math = row_math(options, context, pieces[0], log=options.log)
    statistics = [*logit_checks(options, [logits], names), BadRows(names)]
    statistics += [_TopK(options.top_k)] if options.top_k else []
    main = RowPass(context, pieces, math, _outputs(options, logits, context), statistics)
    return main, main.run_and_report(context)


class _TopK(Statistic[None]):
    """Has the kernels keep each row's K largest logits, and fills the outputs from those."""

    name = "top_k"
    sees_state = True

    def __init__(self, k: int) -> None:
        self.k, self.row_bytes = k, k * TOP_ENTRY_BYTES

    def prepare(self, band: Band) -> None:
        shape, classes = (band.outer, self.k, band.inner), dict(band.outputs).get(TOP_CLASSES)
        if classes is None or classes.dtype != INT32:
            classes = band.take("top classes", shape, INT32)
        band.top_indices = classes.reshape(shape)
        band.top_logits = band.take("top logits", shape, band.math.real)

    def see_state(self, band: Band, state: TiledRows) -> None:
        if (values := dict(band.outputs).get(TOP_VALUES)) is not None:
            state.emit(Tile(0, band.top_logits, output=band.folded(values)))

    def of(self, band: Band) -> None:
        if (classes := dict(band.outputs).get(TOP_CLASSES)) is not None and classes.dtype != INT32:
            classes[...] = to_host(band.top_indices).astype(classes.dtype).reshape(classes.shape)


def _outputs(options: SoftmaxOptions, logits: Provider, context: Context) -> dict[str, RowOutput]:
    as_stored = logits.dtype if is_float(logits.dtype) else FLOAT32
    dtype = BYTE if options.dtype == "uint8" else context.output_dtype(as_stored)
    indices_dtype, impossible = _indices_dtype(options, logits), -inf if options.log else 0.0
    outputs = column_outputs(options.write, value_dtype(context, logits))
    if options.top_k:
        return outputs | {
            "output": RowOutput(TOP_VALUES, dtype, options.top_k, impossible),
            "indices": RowOutput(TOP_CLASSES, indices_dtype, options.top_k),
        }
    return outputs | {
        "output": RowOutput(WIDE, dtype, logits.classes, impossible),
        "indices": RowOutput("predicted", indices_dtype),
    }


def _indices_dtype(options: SoftmaxOptions, logits: Provider) -> DType:
    dtype = np.dtype(options.indices_dtype)
    # The largest value is no class: it marks a non-finite row.
    if logits.classes > (most := np.iinfo(dtype).max):
        raise BadInputError(
            f"{logits.source.name} has {logits.classes:,} classes on axis {logits.axis}, but {dtype} holds "
            f"{most:,} beside its mark for a non-finite row; use a wider --indices-dtype, or check --axis"
        )
    return dtype
