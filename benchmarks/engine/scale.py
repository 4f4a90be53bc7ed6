"""Time and peak memory at ten times the usual size: 16 GB of logits, and 200 million short rows.

The large inputs are the usual ones ten times over, so every result must repeat bit for bit. Both sizes
start from a cold cache, since the larger may not fit in it. It needs 35 GB of disk, and deletes its files.
The table goes to stdout, as Markdown. The exit status is 1 if a result is wrong or memory is exceeded.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from harness.arguments import argument_parser, select
from harness.checks import load, spread
from harness.files import Scale, empty, evict, scratch_folder
from harness.processes import MEMORY_ALLOWANCE_MIB, Summary, timed, xent_with_peak
from harness.tables import describe_machine, print_table, verdict
from inputs import language_model, synthetic
from numpy.testing import assert_allclose, assert_array_equal

TIMES = 10
BUDGET_MIB = 128
# Growth beyond this is not linear, allowing for the disk's noise.
INPUTS = {
    "wide": (language_model.logits, language_model.labels),
    "short": (synthetic.short_logits, synthetic.short_labels),
}
JOBS = {"loss": "--output", "loss with backprop": "--backprop"}


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    summary: Summary


def write_repeated(source: Path, target: Path) -> Path:
    values = load(source)
    header = np.lib.format.header_data_from_array_1_0(values)
    with target.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, header | {"shape": (TIMES * len(values), *values.shape[1:])}
        )
        for _ in range(TIMES):
            file.write(values.data)
    return target


def run_cold(inputs: list[Path], option: str, output: Path) -> Run:
    output.parent.mkdir(exist_ok=True)
    empty(output.parent)
    evict(*inputs)
    arguments = ("loss", *inputs, option, output, "--worst=10", f"--memory={BUDGET_MIB}MiB")
    seconds, (summary, peak) = timed(lambda: xent_with_peak(*arguments))
    return Run(seconds, peak, summary)


def check_repeated(usual: Run, large: Run, usual_output: Path, large_output: Path) -> None:
    assert_array_equal(large.summary["rows"], TIMES * usual.summary["rows"])
    assert_allclose(large.summary["loss_sum"], TIMES * usual.summary["loss_sum"], rtol=1e-11)
    once = load(usual_output)
    rows = spread(len(once))
    for part in np.split(load(large_output), TIMES):
        assert_array_equal(part[rows], once[rows])


def measure_sizes(inputs: list[Path], repeats: int) -> Iterator[tuple[str, list[Run], list[Run]]]:
    with scratch_folder() as scratch:
        # The large input, an output as large, and the usual output.
        needed = (2 * TIMES + 1) * sum(path.stat().st_size for path in inputs)
        if shutil.disk_usage(scratch).free < needed:
            sys.exit(f"this needs {needed / 1e9:.0f} GB of free disk in {scratch.parent}")
        repeated = [write_repeated(path, scratch / path.name) for path in inputs]
        outputs = (scratch / "usual" / "output.npy", scratch / "large" / "output.npy")
        for title, option in JOBS.items():
            usual, large = [], []
            for _ in range(repeats):
                usual.append(run_cold(inputs, option, outputs[0]))
                large.append(run_cold(repeated, option, outputs[1]))
                check_repeated(usual[-1], large[-1], *outputs)
            yield title, usual, large


def main() -> int:
    parser = argument_parser(__doc__, repeats=1, rows=list(INPUTS))
    options = parser.parse_args()
    names, scale = select(parser, options.rows, list(INPUTS)), Scale(options.small)
    allowed = BUDGET_MIB + MEMORY_ALLOWANCE_MIB
    print(f"{describe_machine()}. Cold cache, `--memory {BUDGET_MIB}MiB`.")
    lines, highest = [], 0.0
    for name in names:
        for title, *sizes in measure_sizes([locate(scale) for locate in INPUTS[name]], options.repeats):
            seconds = [median(run.seconds for run in runs) for runs in sizes]
            peaks = [max(run.peak_mib for run in runs) for runs in sizes]
            summary, growth, highest = sizes[1][0].summary, seconds[1] / seconds[0], max(highest, *peaks)
            lines.append(
                (
                    f"{title}, {summary['rows']:,} x {summary['classes']:,}",
                    *(f"{value:.2f}" for value in seconds),
                    f"{growth:.1f}x",
                    f"{peaks[0]:.0f}",
                    f"{peaks[1]:.0f}, {verdict(max(peaks) <= allowed)}",
                )
            )
    times = ("A tenth, s", "All, s", "Growth")
    print_table(("Work", *times, "A tenth, peak MiB", f"All, peak MiB (at most {allowed})"), lines)
    return int(highest > allowed)
