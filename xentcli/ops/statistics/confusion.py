"""The confusion matrix: how often each label was predicted as each class."""

from collections.abc import Sequence

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import INT64
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.outputs import whole_job_sink
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing
from xentcli.ops.statistics.statistic import Findings

MAX_CLASSES = 4096
ENTRIES_AT_ONCE = 1 << 18


class Confusion(Summing):
    name = "confusion"
    columns = ("predicted",)

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        logits, place = pieces[0].logits, context.results[self.name]
        if logits.classes > MAX_CLASSES:
            raise BadInputError(
                f"{logits.source.name} has {logits.classes:,} classes, past the limit of {MAX_CLASSES} for a "
                "confusion matrix; use --per-class, or --write predicted=OUT"
            )
        if isinstance(place, str) and "*" in place:
            raise UsageError(f"{place} is a pattern, but one confusion matrix covers all files; drop the *")
        shape = (logits.classes, logits.classes)
        chunks = (min(logits.classes, ENTRIES_AT_ONCE // logits.classes), logits.classes)
        self.sink = whole_job_sink(self.name, shape, INT64, ("label", "predicted"), chunks, context)

    def of(self, band: Band) -> dict[str, KeyedSums]:
        # The predicted class of an ignored or non-finite row is -1, which leaves it out.
        keys = [Key(classes, band.math.classes) for classes in (band.labels, band.columns["predicted"])]
        return {"pairs": KeyedSums.of(band, keys)}

    def write_outputs(self, value: dict[str, KeyedSums] | None, findings: Findings) -> None:
        classes = findings.math.classes
        for start, stop in spans((0, classes), (self.sink.chunks or [ENTRIES_AT_ONCE // classes])[0]):
            keys = np.arange(start * classes, stop * classes)
            counts = (value["pairs"].lines(keys) if value else 0 * keys).reshape(-1, classes)
            findings.context.space.write(self.sink, ((start, stop), (0, classes)), counts)
