"""The commands that run a job, and the options of each."""

from xentcli.options.common import Options
from xentcli.options.fit import FitOptions
from xentcli.options.members import MergeOptions, UpdateOptions
from xentcli.options.rows import CompareOptions, LossOptions, SoftmaxOptions

JOBS: dict[str, type[Options]] = {
    options.command: options
    for options in (SoftmaxOptions, LossOptions, FitOptions, UpdateOptions, MergeOptions, CompareOptions)
}
