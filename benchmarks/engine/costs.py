"""Time and peak memory on awkward inputs, at their size and at ten times that.

Jobs run with --memory 64MiB and at most 128 open files. It needs 15 GB of disk, and deletes its files.
The table goes to stdout, as Markdown. The exit status is 1 if memory is exceeded.
"""

import argparse
import os
import resource
import sys
from contextlib import chdir

from harness.arguments import select
from harness.files import scratch_folder
from harness.processes import MEMORY_ALLOWANCE_MIB, timed, xent_with_peak
from harness.tables import describe_machine, print_table
from inputs import awkward

BUDGET_MIB, OPEN_FILES = 64, 128
CASES = {
    "inflating": ("a bz2 chunk that inflates to 1 GiB", awkward.inflating_chunk),
    "header": ("a damaged safetensors header of 32 MiB", awkward.damaged_header),
    "names": ("a mismatch of names among 50,000 tensors", awkward.mismatched_names),
    "absent": ("4 million absent chunks", awkward.absent_chunks),
    "fortran": ("Fortran order, 30 x 9^7, `--axis 3`", awkward.fortran_order),
    "crossed-compare": (
        "`compare` of 128 MB of zstd chunked by rows and by columns",
        awkward.crossed_chunks("compare rows.zarr columns.zarr"),
    ),
    "crossed-update": (
        "`update` of the same",
        awkward.crossed_chunks("update rows.zarr columns.zarr --op add -o out.zarr"),
    ),
    "worst": ("`--worst 100000` of 20 million rows", awkward.worst_rows),
    "top-k": ("`--top-k 1000000` of one row", awkward.long_top_k),
    "outputs": ("300 output files", awkward.many_outputs),
    "row": ("one row of 500 million classes to Zarr", awkward.long_row),
}


def measure(write: awkward.Write, times: int) -> tuple[str, float]:
    """A cell of the table, and the peak in MiB."""
    with scratch_folder() as folder:
        with chdir(folder):
            arguments = (*write(times).split(), f"--memory={BUDGET_MIB}MiB")
        os.sync()
        seconds, (summary, peak) = timed(lambda: xent_with_peak(*arguments, folder=folder, may_fail=True))
    if "error" in summary:
        print(summary["error"], file=sys.stderr)
    return f"{'refused in ' * ('error' in summary)}{seconds:.1f} s, {peak:.0f} MiB", peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    names = select(parser, parser.parse_args().rows, list(CASES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    print(f"{describe_machine()}.")
    runs = {CASES[name][0]: [measure(CASES[name][1], times) for times in (1, 10)] for name in names}
    lines = ((title, *(cell for cell, _ in sizes)) for title, sizes in runs.items())
    print_table(("Input", "At that size", "At ten times the size"), lines)
    return int(max(peak for sizes in runs.values() for _, peak in sizes) > BUDGET_MIB + MEMORY_ALLOWANCE_MIB)
