"""The rows with the highest values. NaN is highest of all, and ties go to the earlier row."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, INT64, Array, widen
from xentcli.engine.job import Summary
from xentcli.engine.work import Workspace
from xentcli.ops.inputs.shapes import place_of
from xentcli.ops.logits.provider import read_broadcast
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.wording import finite
from xentcli.stores.boxes import extent, grown, replaced, without

VALUE, PIECE, POSITION, FIRST_CLASS = range(4)
# This many dense labels are read at a time, to find the largest of each listed row.
LABEL_ELEMENTS = 1 << 18


def _highest(values: Array, count: int) -> tuple[Array, Array]:
    """Returns the indices that are surely among the highest `count`, and those that tie for the rest."""
    if len(values) <= count:
        return np.arange(len(values)), np.arange(0)
    threshold = np.partition(values, -count)[-count]
    if np.isnan(threshold):
        return np.arange(0), np.flatnonzero(np.isnan(values))
    return np.flatnonzero(~(values <= threshold)), np.flatnonzero(values == threshold)


class WorstRows(Statistic[Array]):
    """Its value has an unsorted line for each row: the row's value, piece, flat position and two classes."""

    def __init__(self, most: int, value_key: str, columns: Mapping[str, str], names_files: bool) -> None:
        """`columns` maps the keys of the two classes in a summary's entry to the columns that hold them."""
        self.most, self.value_key, self.fields, self.names_files = most, value_key, columns, names_files
        # A value that enough rows are known to reach, so that bands can pass over every row below it.
        # Threads share it without a lock: any value that was once right stays right.
        self.bar = -np.inf
        if most:
            self.name, self.columns = "worst", ("value", *(c for c in columns.values() if c != "label"))

    def of(self, band: Band) -> Array | None:
        values = band.column("value")
        bar = self.bar
        passes = ~(values < bar)
        # An ignored row's value is 0.
        if bar <= 0 and band.live is not None:
            passes &= band.live
        if not len(row_indices := np.flatnonzero(passes)):
            return None
        above, tied = _highest(values[row_indices], self.most)
        row_indices = row_indices[np.concatenate([above, tied[: self.most - len(above)]])]
        offsets = np.unravel_index(row_indices, extent(band.box))
        places = [offset + start for offset, (start, _) in zip(offsets, band.box, strict=True)]
        position = np.ravel_multi_index(places, replaced(band.shape, band.axis, 1))
        listed = [
            np.full(len(row_indices), -1)
            if name == "label" and band.labels is None
            else band.column(name)[row_indices]
            for name in self.fields.values()
        ]
        table = np.column_stack(
            [values[row_indices], np.full(len(row_indices), band.piece), position, *listed]
        )
        return table.astype(FLOAT64, copy=False)

    def merge(self, earlier: Array, later: Array) -> Array:
        table = np.concatenate([earlier, later])
        above, tied = _highest(table[:, VALUE], self.most)
        if len(tied):
            self.bar = float(np.fmax(self.bar, table[tied[0], VALUE]))
        tied = tied[np.lexsort((table[tied, POSITION], table[tied, PIECE]))[: self.most - len(above)]]
        return table.take(np.concatenate([above, tied]), axis=0)

    def report(self, value: Array | None, findings: Findings) -> Summary:
        if value is None:
            return {"worst": []}
        scores = value[:, VALUE]
        table = value[np.lexsort((value[:, POSITION], value[:, PIECE], -scores, ~np.isnan(scores)))]
        entries: list[Summary] = [{}] * len(table)
        for number in np.unique(table[:, PIECE]):
            lines = np.flatnonzero(table[:, PIECE] == number)
            found = self._entries(findings.pieces[int(number)], table[lines], findings.context.space)
            for line, entry in zip(lines.tolist(), found, strict=True):
                entries[line] = entry
        return {"worst": entries}

    def _entries(self, piece: Piece, table: Array, space: Workspace) -> list[Summary]:
        positions = np.column_stack(np.unravel_index(table[:, POSITION].astype(INT64), piece.frame))
        positions[:, 0] += piece.pairing.start
        fields: dict[str, list[Any]] = {"index": np.delete(positions, piece.axis, axis=1).tolist()}
        if self.names_files:
            from_end = len(piece.frame) - piece.axis
            places = [place_of(piece.lead, position) for position in positions.tolist()]
            fields["index"] = [list(without(tuple(within), len(within) - from_end)) for _, within in places]
            fields["file"] = [file for file, _ in places]
        fields[self.value_key] = list(map(finite, table[:, VALUE].tolist()))
        classes = dict(zip(self.fields, table[:, FIRST_CLASS:].astype(INT64).T, strict=True))
        if piece.target.kind == "dense":
            classes["label"] = _likeliest_labels(piece, positions, space)
        # The label is shown before the prediction.
        fields |= {key: classes[key].tolist() for key in sorted(classes, key=lambda key: key != "label")}
        return [dict(zip(fields, line, strict=True)) for line in zip(*fields.values(), strict=True)]


def _likeliest_labels(piece: Piece, positions: Array, space: Workspace) -> Array:
    """The class of each row's largest dense label. Rows that lie close together are read together."""
    labels, axis, classes = piece.target.provider, piece.axis, piece.logits.classes
    assert labels is not None
    frame = replaced(labels.shape, axis, 1)
    step = grown((1,) * len(frame), frame, LABEL_ELEMENTS // classes)
    groups = np.unique(positions // step, axis=0, return_inverse=True)[1].reshape(-1)
    order = np.argsort(groups, kind="stable")
    found, largest = np.zeros(len(positions), INT64), np.full(len(positions), -np.inf)
    for lines in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        corner = positions[lines].min(axis=0)
        box = tuple(zip(corner.tolist(), (positions[lines].max(axis=0) + 1).tolist(), strict=True))
        within = tuple(np.delete(positions[lines] - corner, axis, axis=1).T)
        for span in spans((0, classes), LABEL_ELEMENTS // prod(extent(box))):
            part = replaced(box, axis, span)
            tile = widen(to_host(read_broadcast(labels.source, part, "labels", False, space)), FLOAT64)
            rows = np.moveaxis(np.broadcast_to(tile, extent(part)), axis, -1)[within].reshape(len(lines), -1)
            rises = rows.max(axis=1) > largest[lines]
            found[lines[rises]] = span[0] + rows.argmax(axis=1)[rises]
            largest[lines[rises]] = rows.max(axis=1)[rises]
    return found
