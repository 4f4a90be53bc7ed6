"""Runs the job behind a public function, and turns its summary into a result."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from glob import glob
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from xentcli.api.keywords import ScoreKeywords
from xentcli.errors import XentError
from xentcli.ops.table import COMMON_NUMBERS, JOBS, parse_options
from xentcli.ops.wording import warnings_of
from xentcli.options.common import RunOptions
from xentcli.options.values import Tensors

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
# A flag that stands as a word of its own, and perhaps the word after it.
FLAG = r"(?<![^\s(])(-o|--[a-z][a-z-]*[a-z0-9])(?![\w/=-]|\.\w)(?: ([\w.-]*\w))?"
# Keys of the summary that say how a job ran. A result's repr leaves them out.
BOOKKEEPING = {"command", "backend", "device", "outputs", *COMMON_NUMBERS}
CONVENTIONS = """
    An input is a path, a pattern of paths, or an array: NumPy, CuPy, PyTorch, JAX, or any other with DLPack
    or the array interface. An output is a path, an array to fill, or True for a new array.
    The result has the outputs and the summary's keys as attributes. Every failure raises XentError.

    Keywords:
"""


class Result(SimpleNamespace):
    """The summary's keys as attributes, and each output under its option's name."""

    def __repr__(self) -> str:
        """A few lines of figures, with arrays and long lists described and not listed."""
        if "steps" in vars(self):
            return "\n".join(f"{step['command']}: {Result(**step)!r}" for step in self.steps)
        lines = ["Result("]
        for key, value in vars(self).items():
            if not (key in BOOKKEEPING or value is None or (isinstance(value, list) and not value)):
                entry = f"{key}={_brief(value)}, "
                if len(lines[-1] + entry) > 100:
                    lines.append(" " * len("Result("))
                lines[-1] += entry
        lines[-1] = lines[-1].removesuffix(", ") + ")"
        for each in vars(self).get("candidates", ()):
            means = {key: value for key, value in each.items() if key.endswith(("_mean", "difference"))}
            lines.append(f"  {each['name']}: {Result(**means)!r}")
        return "\n".join(map(str.rstrip, lines))


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if hasattr(value, "shape"):
        return f"<{'bfloat16' if str(value.dtype) == '|V2' else value.dtype} {tuple(value.shape)}>"
    is_long = isinstance(value, list | dict) and (len(value) > 10 or len(repr(value)) > 60)
    return f"<{len(value):,} {'entry' if len(value) == 1 else 'entries'}>" if is_long else repr(value)


def with_keywords(message: str, given: Iterable[Any] = ()) -> str:
    """Respells the command line's flags in a message as Python keywords.

    `add --shift, or --axis 0` becomes `add shift=True, or axis=0`. The paths in `given` stay as they are.
    """
    paths = (re.escape(path) for path in _paths(given) if re.search(FLAG, path))
    return re.sub("|".join([*paths, FLAG]), _as_keyword, message)


def _paths(given: Iterable[Any]) -> Iterator[str]:
    """Yields the paths among a call's arguments, and the matches of those that are patterns."""
    for value in given:
        if isinstance(value, str | os.PathLike):
            yield (path := str(os.fspath(value)))
            yield from glob(path) if "\0" not in path else ()
        elif isinstance(value, list | tuple | dict):
            entries = value.values() if isinstance(value, dict) else value
            yield from _paths(each for each in entries if isinstance(each, str | os.PathLike))


def _as_keyword(match: re.Match[str]) -> str:
    flag, following = match.groups("")
    name = "output" if flag == "-o" else flag[2:].replace("-", "_")
    options = [job.declared()[name] for job in JOBS.values() if name in job.declared()]
    if not options:
        return match[0]
    is_choice = any(following in option.choices for option in options if option.kind == "value")
    if options[0].kind == "flag":
        name += "" if following == "must" else "=True"
    elif re.fullmatch(r"-?[0-9.]+(e-?[0-9]+)?", following):
        return f"{name}={following}"
    elif is_choice or following[:1].isdigit():
        return f"{name}='{following}'"
    return f"{name} {following}".rstrip()


@contextmanager
def failures_with_keywords(given: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except XentError as error:
        error.args = (with_keywords(str(error), given),)
        error.__notes__ = [with_keywords(note, given) for note in getattr(error, "__notes__", [])]
        raise


def log_warnings(summary: dict[str, Any], given: Sequence[Any]) -> None:
    """Logs the warnings of a job or run, and respells their flags as keywords in the summary."""
    for job in summary.get("steps", [summary]):
        job["warnings"] = [with_keywords(warning, given) for warning in job["warnings"]]
    for warning in warnings_of(summary):
        import logging

        logging.getLogger("xentcli").warning("%s", warning)


def documented(function: F) -> F:
    """Spells out `**shared` in the signature and adds each option's help to the docstring, for help()."""
    options = JOBS.get(function.__name__, RunOptions).declared()
    *parameters, _ = (signature := inspect.signature(function)).parameters.values()
    for name, hint in ScoreKeywords.__annotations__.items():
        if name in options and name not in signature.parameters:
            # A run's defaults are in its file.
            default = options[name].default if function.__name__ in JOBS else None
            kind, annotation = inspect.Parameter.KEYWORD_ONLY, hint.__forward_arg__
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    explained = []
    for option in (options[each.name] for each in parameters if each.kind == each.KEYWORD_ONLY):
        # Show the metavar, which the help text refers to or which lists the choices.
        value = f"={option.metavar}" if option.kind == "value" else ""
        explained.append(f"        {option.name}{value}: {with_keywords(option.help)}\n")
    function.__doc__ = f"{function.__doc__}{CONVENTIONS}{''.join(explained)}"
    return function


def job(declaration: Callable[P, None]) -> Callable[P, Result]:
    """Turns a signature and its docstring into the function that runs the command of that name.

    Only the arguments that the caller gave are passed on, so the defaults are the command's own.
    """
    code = declaration.__code__
    by_position = code.co_varnames[: code.co_argcount]

    @wraps(declaration)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        from xentcli.ops.perform import check_thresholds, perform
        from xentcli.ops.progress import logged_if_asked

        # The declaration has no body: calling it raises TypeError for missing or surplus tensors.
        declaration(*arguments, **{k: v for k, v in keywords.items() if k in by_position})  # type: ignore[arg-type]
        given = (*arguments, *keywords.values())
        with failures_with_keywords(given):
            named: dict[str, Any] = dict(zip(by_position, arguments, strict=False))
            if len(arguments) > len(by_position):
                several: Any = arguments[len(by_position) - 1 :]
                named[by_position[-1]] = Tensors(several)
            options = parse_options(call.__name__, named | keywords)
            with logged_if_asked(options) as progress:
                summary, outputs = perform(options, progress)
            log_warnings(summary, given)
            check_thresholds(options, summary)
        return Result(**summary | outputs)

    call.__annotations__["return"] = "Result"
    return documented(call)
