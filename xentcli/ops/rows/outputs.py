"""The outputs that hold something of each row, and their sinks."""

from collections.abc import Iterable
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from xentcli.backends.schema import COLUMNS
from xentcli.dtypes import INT32, DType
from xentcli.ops.context import Context
from xentcli.ops.rows.opening import Operands, value_dtype
from xentcli.stores.boxes import Shape, grown, replaced, without
from xentcli.stores.protocol import Sink, Wanted

if TYPE_CHECKING:
    from xentcli.ops.rows.coverage import Coverage

# What an output may hold, if not a column. The first two are wide: they have a value for each class.
PROBABILITIES, GRADIENT, TOP_VALUES, TOP_CLASSES = "probabilities", "gradient", "top values", "top classes"
WIDE = (PROBABILITIES, GRADIENT)
CLASS_NUMBERS = (TOP_CLASSES, *(name for name, column in COLUMNS.items() if column.holds_classes))

# A chunk is written by one task, so a per-row chunk may cover only a few wide ones.
WIDE_CHUNKS_PER_ROW_CHUNK, MOST_ROW_CHUNK = 16, 1 << 16
# A row of more classes than the first is cut into chunks of the second.
WIDEST_WHOLE_ROW, CLASSES_IN_CHUNK = 1 << 22, 1 << 20


class RowOutput(NamedTuple):
    # The name of a column, or one of the four above.
    content: str
    dtype: DType
    # The length of its class axis; None if it has none.
    width: int | None = None
    # Its value in a row that `--missing skip` leaves out.
    blank: float = 0.0


def column_outputs(names: Iterable[str], float_dtype: DType) -> dict[str, RowOutput]:
    """For those of the names given to --write that are columns."""
    columns = {name: COLUMNS[name] for name in names if name in COLUMNS}
    return {name: RowOutput(name, float_dtype if c.dtype == "real" else INT32) for name, c in columns.items()}


def open_sink(
    name: str, output: RowOutput, operands: Operands, context: Context, coverage: "Coverage | None"
) -> Sink:
    pairing, axis = operands.pairing, operands.logits.axis
    # A wide output is laid out like the logits that it comes from.
    like = pairing.part_of(operands.logits.role) if output.content in WIDE else pairing.part
    axes, frame = tuple(range(len(like.shape))), replaced(like.shape, axis, 1)
    chunks = _default_chunks(output, frame, operands, context)
    if output.width is None:
        wanted = Wanted(without(frame, axis), output.dtype, like, without(axes, axis), without(chunks, axis))
    else:
        width = (
            CLASSES_IN_CHUNK if output.content in WIDE and output.width > WIDEST_WHOLE_ROW else output.width
        )
        wanted = Wanted(
            replaced(frame, axis, output.width), output.dtype, like, axes, replaced(chunks, axis, width)
        )
    wanted = wanted._replace(
        # A chunk of hidden states may have far more rows than a task can hold the logits of.
        follows_chunks=not context.heads,
        holds_classes=output.content in CLASS_NUMBERS,
        ranked_axis=axis if output.content in (TOP_VALUES, TOP_CLASSES) else None,
        occupied=coverage.occupies if coverage else None,
        blank=output.blank if coverage else 0.0,
    )
    sink = context.sinks_for(name, pairing.outputs[name], {"": wanted})[""]
    if coverage and sink.blank != output.blank:
        coverage.visits_all = True
    return sink


def _default_chunks(output: RowOutput, frame: Shape, operands: Operands, context: Context) -> Shape:
    """The rows in a Zarr chunk. Those of narrow outputs are multiples of those of wide ones."""
    logits = operands.logits
    itemsize = max(logits.dtype.itemsize, value_dtype(context, logits).itemsize)
    chunks = grown((1,) * len(frame), frame, context.chunk_bytes // (logits.classes * itemsize))
    if output.width == logits.classes:
        return chunks
    most = min(MOST_ROW_CHUNK, context.chunk_bytes // (8 * (output.width or 1)))
    return grown(chunks, frame, min(most, WIDE_CHUNKS_PER_ROW_CHUNK * prod(chunks)))
