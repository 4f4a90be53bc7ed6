"""The temperature that --fit-temperature found, in `first_passes/temperature.py`."""

from xentcli.engine.job import Summary
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.simple_values import Sum


class FittedTemperature(Statistic[Sum]):
    keys = ("temperature",)

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        return {"temperature": findings.math.temperature}
