"""The outputs that hold something of each row, and their sinks."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.schema import COLUMNS
from xentcli.dtypes import INT32, DType
from xentcli.ops.context import Context
from xentcli.ops.inputs.opening import value_dtype
from xentcli.ops.logits.provider import Stored
from xentcli.ops.rows.piece import Piece
from xentcli.options.rows import RowOptions
from xentcli.stores.boxes import Shape, grown, replaced, without
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.formats.flat import FlatSink
from xentcli.stores.patterns import Joined, JoinedSink
from xentcli.stores.protocol import Sink, Wanted

# The contents of outputs that are not columns. WIDE is the softmax or the gradient.
WIDE, TOP_VALUES, TOP_CLASSES = "wide", "top values", "top classes"
CLASS_NUMBERS = (TOP_CLASSES, *(name for name, column in COLUMNS.items() if column.holds_classes))

# A chunk is written by one task, so a per-row chunk may cover only a few wide ones.
WIDE_CHUNKS_PER_ROW_CHUNK, MOST_ROW_CHUNK = 16, 1 << 16
# A row of more classes than the first is cut into chunks of the second.
WIDEST_WHOLE_ROW, CLASSES_IN_CHUNK = 1 << 22, 1 << 20


class RowOutput(NamedTuple):
    # The name of a column, or one of the three above.
    content: str
    dtype: DType
    # The length of its class axis; None if it has none.
    width: int | None = None
    # Its value in a row that `--missing skip` leaves out.
    blank: float = 0.0


def column_outputs(names: Iterable[str], float_dtype: DType) -> dict[str, RowOutput]:
    """Describes the outputs for those names given to --write that are columns."""
    columns = {name: COLUMNS[name] for name in names if name in COLUMNS}
    return {name: RowOutput(name, float_dtype if c.dtype == "real" else INT32) for name, c in columns.items()}


def open_sinks(piece: Piece, outputs: Mapping[str, RowOutput], context: Context) -> None:
    """Gives the piece a sink for each of those outputs that was asked for."""
    if isinstance(options := context.options, RowOptions) and options.missing == "skip":
        from xentcli.ops.rows.coverage import Coverage

        sources = {provider.role: provider.source for provider in piece.models}
        coverage = Coverage(sources, piece.frame, piece.axis, piece.pairing.start)
        piece.coverage = coverage if coverage.absent.total() else None
    for name in piece.pairing.outputs:
        if (output := outputs.get(name)) and output.content == WIDE:
            piece.wide = _open_sink(name, output, piece, context)
        elif output:
            piece.narrow = [*piece.narrow, (output.content, _open_sink(name, output, piece, context))]
    _uncross(piece, context)


def piece_sink(name: str, wanted: Wanted, piece: Piece, context: Context, of_documents: bool = False) -> Sink:
    """The sink of one of a piece's outputs. `of_documents` says that it has one value for each file."""
    places, lead = piece.pairing.outputs[name], piece.lead
    if not isinstance(places, list):
        return context.sinks_for(name, places, {"": wanted})[""]
    assert isinstance(lead, Joined)
    parts: list[Sink] = []
    for place, part in zip(places, lead.parts, strict=True):
        shape = replaced(wanted.shape, 0, 1 if of_documents else part.shape[0])
        own = wanted._replace(shape=lead.dropped + shape[of_documents:], like=part)
        sink = context.sinks_for(name, place, {"": own})[""]
        assert isinstance(sink, FlatSink)
        parts.append(sink if sink.shape == shape else sink.reshaped(shape))
    return JoinedSink(name, parts)


def whole_job_sink(
    name: str, shape: Shape, dtype: DType, axes: tuple[str, ...], chunks: Shape, context: Context
) -> Sink:
    """Opens an output whose axes match no input's, such as a confusion matrix."""
    like = ArraySource(name, np.broadcast_to(np.int8(0), shape))
    like.dimension_names = axes
    # --chunks is meant for the axes of the logits, so it applies only where the ranks agree.
    context.layout = context.layout._replace(mixed_ranks=True)
    wanted = Wanted(shape, dtype, like, tuple(range(len(shape))), chunks)
    return context.sinks_for(name, context.results[name], {"": wanted})[""]


def _uncross(piece: Piece, context: Context) -> None:
    """Rechunks those of the stored inputs whose chunks lie across the others', or the wide output's."""
    stored = [each for each in piece.providers if isinstance(each, Stored)]
    tensors = [*(each.source for each in stored), *filter(None, [piece.wide])]
    # A sparse input would be written out in full.
    if stored and len(tensors) > 1 and any(tensor.chunks for tensor in tensors) and not piece.coverage:
        from xentcli.engine.rechunk import uncrossed

        sink = piece.wide if piece.logits in stored else None
        sources = uncrossed([each.source for each in stored], sink, context.budget)
        for each, source in zip(stored, sources, strict=True):
            each.source = source


def _open_sink(name: str, output: RowOutput, piece: Piece, context: Context) -> Sink:
    pairing, axis, coverage = piece.pairing, piece.axis, piece.coverage
    # A wide output is laid out like the logits that it comes from.
    like = pairing.part_of(piece.logits.role) if output.content == WIDE else pairing.part
    axes, frame = tuple(range(len(like.shape))), replaced(like.shape, axis, 1)
    chunks = _default_chunks(output, frame, piece, context)
    if output.width is None:
        wanted = Wanted(without(frame, axis), output.dtype, like, without(axes, axis), without(chunks, axis))
    else:
        is_too_wide = output.content == WIDE and output.width > WIDEST_WHOLE_ROW
        width = CLASSES_IN_CHUNK if is_too_wide else output.width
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
    sink = piece_sink(name, wanted, piece, context)
    if not coverage:
        return sink
    coverage.visits_all |= sink.blank != output.blank
    # The kernels give an ignored row 0, so a wide output whose blank is 0 needs no blanking.
    return coverage.blanking(sink, output.blank) if output.content != WIDE or output.blank else sink


def _default_chunks(output: RowOutput, frame: Shape, piece: Piece, context: Context) -> Shape:
    """The rows in a Zarr chunk. Those of narrow outputs are multiples of those of wide ones."""
    logits = piece.logits
    itemsize = max(logits.dtype.itemsize, value_dtype(context, logits).itemsize)
    chunks = grown((1,) * len(frame), frame, context.chunk_bytes // (logits.classes * itemsize))
    if output.width == logits.classes:
        return chunks
    most = min(MOST_ROW_CHUNK, context.chunk_bytes // (8 * (output.width or 1)))
    return grown(chunks, frame, min(most, WIDE_CHUNKS_PER_ROW_CHUNK * prod(chunks)))
