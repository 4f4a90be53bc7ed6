"""The options of every job, and how given values become an `Options` object."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, NoReturn, Self

from xentcli.backends import MODULES
from xentcli.dtypes import FLOATS
from xentcli.errors import UsageError
from xentcli.options import values
from xentcli.options.option import HelpGroup, Option, choice, flag, many, value

LAYOUT_OPTIONS = ("chunks", "compression", "zarr_format")
# These do not affect the result, so an interrupted job may be resumed with other values.
FREE_ON_RESUME = {"json", "quiet", "progress_every", "overwrite", "resume", "dry_run", "strict", "as_given"}
FREE_ON_RESUME |= {"fail_if", "memory", "threads", "device", "scheduler"}


class Options:
    """A command's options, checked as far as can be without opening a tensor. They never change."""

    command: ClassVar[str]

    json = flag("Print the summary as one JSON object.")

    _files = HelpGroup.FILES
    overwrite = flag("Replace existing outputs.")
    dtype = choice(FLOATS, "The dtype of every float output.", None)
    chunks = value(values.chunk_sizes, "64,-1", "Chunks of Zarr outputs; -1 is a whole axis.", None)
    compression = choice(("none", "zstd", "lz4"), "The codec of Zarr outputs.", None)
    zarr_format = choice((2, 3), "The format of Zarr outputs.", None)

    _checks = HelpGroup.CHECKS
    dry_run = flag("Check the inputs, show the plan and write nothing.")
    strict = flag("Fail on a warning, and publish nothing.")
    as_given = flag("Take inputs that look like a mistake as they are.")
    fail_if = many(values.condition, "KEY>X", "Fail if the summary meets this, as in 'loss_mean>3'.")

    _running = HelpGroup.RUNNING
    resume = flag("Continue an interrupted job.")
    memory = value(values.size, "SIZE", "The bound on one process's buffers.  [default: 512MiB]", 512 << 20)
    threads = value(values.integer(1, 4096), "N", "Compute on N.  [default: the usable cores]", None)
    backend = choice(MODULES, "What computes.", "cpu")
    device = value(values.integer(0, 1023), "N", "Which of the backend's devices.", 0)
    scheduler = value(values.text, "ADDRESS", "Run on this Dask cluster.", None)
    quiet = flag("Show no progress.")
    progress_every = value(values.number(0.01, 1e6), "SECONDS", "Log progress at this interval.", None)

    def __init__(self, given: Mapping[str, Any]) -> None:
        vars(self).update(self.parse_values(given))
        for name, option in self.declared().items():
            if option.kind == "argument" and not self.is_given(name):
                raise UsageError(f"{self.command} needs {option.spelling}")
        for conflict in self.conflicts():
            raise UsageError(conflict)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("options never change; use replace()")

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option[Any]]:
        """Returns the options keyed by name, the command's own first."""
        attributes = {name: getattr(cls, name) for base in cls.__mro__ for name in vars(base)}
        return {name: option for name, option in attributes.items() if isinstance(option, Option)}

    @classmethod
    def parse_values(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Parses each value by itself. None stands for an option that is not given."""
        declared, parsed = cls.declared(), {}
        for name, raw in given.items():
            if name not in declared:
                raise unknown(f"{cls.command} option", name, declared)
            if raw is not None:
                try:
                    parsed[name] = declared[name].parse(raw)
                except ValueError as error:
                    expected, found, *_ = *error.args, raw
                    raise UsageError(
                        f"{declared[name].spelling} must be {expected}, not {values.shown(found)}"
                    ) from None
        return {name: entry for name, entry in parsed.items() if entry is not None}

    def conflicts(self) -> Iterator[str]:
        """Yields a message for each conflict among the options."""
        yield from ()

    @property
    def rewritten(self) -> Any:
        """The input that the job replaces in place, if it has one."""
        return None

    def held_conditions(self, summary: Mapping[str, Any]) -> list[values.Condition]:
        return [condition for condition in self.fail_if if condition.met_in(summary)]

    def is_given(self, name: str) -> bool:
        return name in vars(self)

    def replace(self, **changes: Any) -> Self:
        """Returns a changed copy. None takes an option back to its default."""
        changed = object.__new__(type(self))
        vars(changed).update({name: new for name, new in (vars(self) | changes).items() if new is not None})
        return changed

    def input_tensors(self) -> dict[str, Any]:
        """The tensors to read, keyed by option. Those of a list have keys like `name[1]`."""
        found: dict[str, Any] = {}
        for name, given in self.of_kind("argument", "input"):
            is_list = isinstance(given, values.Tensors)
            found |= {f"{name}[{i}]": each for i, each in enumerate(given)} if is_list else {name: given}
        return found

    def outputs(self) -> dict[str, Any]:
        """The destinations, keyed by option or by the name given to --write."""
        named = {name: place for _, table in self.of_kind("outputs") for name, place in table.items()}
        return dict(self.of_kind("output")) | named

    def of_kind(self, *kinds: str) -> list[tuple[str, Any]]:
        """The names and values of the given options of these kinds."""
        given, declared = vars(self), self.declared().items()
        return [(name, given[name]) for name, option in declared if name in given and option.kind in kinds]


class RunOptions(Options):
    """`xent run` takes the options that all jobs share."""

    command = "run"


def unknown(what: str, key: Any, known: Iterable[str]) -> UsageError:
    from difflib import get_close_matches

    known = list(known)
    nearest = get_close_matches(str(key), known, 1, cutoff=0.75)
    hint = f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(known)}"
    return UsageError(f"unknown {what} {key}; {hint}")
