"""The statistics that loss and compare share, since both give each row a score."""

from collections.abc import Mapping
from typing import Any

from xentcli.ops.rows.opening import Inputs
from xentcli.ops.rows.statistic import Statistic
from xentcli.ops.statistics.worst import WorstRows
from xentcli.options.rows import ScoreOptions


def score_statistics(
    options: ScoreOptions, inputs: Inputs, key: str, quantity: str, title: str, classes: Mapping[str, str]
) -> list[Statistic[Any]]:
    """`key` and `quantity` name the score in the summary and the picture; `classes` is for `WorstRows`."""
    names_files = next(iter(inputs.parts.values())).stems is not None
    statistics: list[Statistic[Any]] = [WorstRows(options.worst, key, classes, names_files)]
    if options.sums_sequences:
        from xentcli.ops.statistics.sequences import Sequences

        statistics.append(Sequences(options.outputs()))
    if options.plot is not None:
        from xentcli.ops.statistics.plot import Plot

        statistics.append(Plot(options.plot, title, quantity))
    return statistics
