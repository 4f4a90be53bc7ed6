"""The confusion matrix: how often each label was predicted as each class."""

from collections.abc import Sequence

import numpy as np

from xentcli.backends.exact_sums import COUNT, Key
from xentcli.dtypes import INT64
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.statistic import Findings
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing, SumsByName
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.protocol import Wanted

MAX_CLASSES = 4096
ENTRIES_AT_ONCE = 1 << 18


class Confusion(Summing):
    name = "confusion"
    columns = ("predicted",)

    def plan_outputs(self, operands: Sequence[Operands], context: Context) -> None:
        logits, place = operands[0].logits, context.results[self.name]
        if logits.classes > MAX_CLASSES:
            raise BadInputError(
                f"{logits.source.name} has {logits.classes:,} classes, past the limit of {MAX_CLASSES} for a "
                "confusion matrix; use --per-class, or --write predicted=OUT"
            )
        if isinstance(place, str) and "*" in place:
            raise UsageError(f"{place} is a pattern, but one confusion matrix covers all files; drop the *")
        shape = (logits.classes, logits.classes)
        # Its axes are no input's, so it follows a stand-in that has only their names.
        like = ArraySource(self.name, np.broadcast_to(INT64.type(0), shape))
        like.dimension_names = ("label", "predicted")
        chunks = (min(logits.classes, ENTRIES_AT_ONCE // logits.classes), logits.classes)
        # --chunks is meant for the axes of the logits, so it applies only where the ranks agree.
        context.layout = context.layout._replace(mixed_ranks=True)
        self.sink = context.sinks_for(self.name, place, {"": Wanted(shape, INT64, like, (0, 1), chunks)})[""]

    def of(self, band: Band) -> SumsByName:
        # The predicted class of an ignored or non-finite row is -1, which leaves it out.
        keys = [Key(classes, band.math.classes) for classes in (band.labels, band.columns["predicted"])]
        return SumsByName(pairs=KeyedSums.of(band, keys))

    def report(self, value: SumsByName | None, findings: Findings) -> Summary:
        classes = findings.math.classes
        keys, table = value["pairs"].whole() if value else (np.zeros(0, INT64), np.zeros((0, 1), INT64))
        for start, stop in spans((0, classes), (self.sink.chunks or [ENTRIES_AT_ONCE // classes])[0]):
            within = slice(*np.searchsorted(keys, [start * classes, stop * classes]))
            counts = np.zeros((stop - start, classes), INT64)
            counts.flat[keys[within] - start * classes] = table[within, COUNT]
            findings.context.space.write(self.sink, ((start, stop), (0, classes)), counts)
        return {}
