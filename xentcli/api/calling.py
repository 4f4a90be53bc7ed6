"""From a call of a public function to a job, and from its summary to a result."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from xentcli.api.shared import JobKeywords, RowKeywords, ScoreKeywords
from xentcli.errors import XentError
from xentcli.options.common import RunOptions
from xentcli.options.jobs import JOBS
from xentcli.options.values import Tensors

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
# A flag that stands as a word of its own, and perhaps the word after it.
FLAG = r"(?<![^\s(])(-o|--[a-z][a-z-]*[a-z0-9])(?![\w/=-]|\.\w)(?: ([\w.-]*\w))?"
# Keys of the summary that say how a job ran. A result's repr leaves them out.
BOOKKEEPING = ("command", "backend", "device", "seconds", "bytes_read", "bytes_written", "blocks", "outputs")


class Result(SimpleNamespace):
    """The summary's keys as attributes, and each output under its option's name."""

    def __repr__(self) -> str:
        """A few lines of figures, with arrays and long lists described and not listed."""
        from textwrap import fill

        if "steps" in vars(self):
            return "\n".join(f"{step['command']}: {Result(**step)!r}" for step in self.steps)
        # NUL holds each entry together while the lines are broken.
        entries = [
            f"{key}={_brief(value)}".replace(" ", "\0")
            for key, value in sorted(vars(self).items(), key=lambda item: item[0] == "warnings")
            if key not in BOOKKEEPING and _says_something(key, value)
        ]
        text = f"Result({', '.join(entries)})"
        lines = fill(text, 100, subsequent_indent=" " * 7, break_long_words=False, break_on_hyphens=False)
        return lines.replace("\0", " ")


def _says_something(key: str, value: Any) -> bool:
    if key in ("ignored", "nonfinite", "blocks_resumed", "missing_chunks") or isinstance(value, list | dict):
        return bool(value)
    # An output that was not asked for is None, and so is a mean that is undefined.
    return value is not None or key.endswith("_mean")


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if hasattr(value, "shape"):
        return f"<{'bfloat16' if str(value.dtype) == '|V2' else value.dtype} {tuple(value.shape)}>"
    if isinstance(value, Sequence | dict) and not isinstance(value, str):
        is_short = len(value) <= 5 and not isinstance(value, dict) and not isinstance(value[0], dict)
        if is_short and len(listed := f"[{', '.join(map(_brief, value))}]") <= 60:
            return listed
        return f"<{len(value):,} {'entry' if len(value) == 1 else 'entries'}>"
    return repr(value)


def with_keywords(message: str, given: Iterable[Any] = ()) -> str:
    """Messages name the command line's flags, and a Python caller is shown keywords in their place.

    `add --shift, or --axis 0` becomes `add shift=True, or axis=0`. The paths in `given` stay as they are.
    """
    paths = (re.escape(path) for path in _paths(given) if re.search(FLAG, path))
    return re.sub("|".join([*paths, FLAG]), _as_keyword, message)


def _paths(given: Iterable[Any]) -> Iterator[str]:
    """Among the arguments of a call, with the matches of patterns."""
    from glob import glob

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
    """Those of a job or a run. Also respells them in the summary."""
    jobs = summary.get("steps", [summary])
    if any(job["warnings"] for job in jobs):
        import logging

        from xentcli.ops.wording import warnings_of

        for job in jobs:
            job["warnings"] = [with_keywords(warning, given) for warning in job["warnings"]]
        for warning in warnings_of(summary):
            logging.getLogger("xentcli").warning("%s", warning)


def full_signature(function: F) -> F:
    """Spells out and explains the function's `**shared` keywords, for help() and a shell's completion."""
    options = JOBS.get(function.__name__, RunOptions).declared()
    *own, _ = (signature := inspect.signature(function)).parameters.values()
    # A run's defaults are in its file, and a Python call logs no progress unless asked to.
    defaults = {name: option.default for name, option in options.items() if function.__name__ in JOBS}
    defaults["progress_every"] = None
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=hint.__forward_arg__
        )
        for name, hint in ScoreKeywords.__annotations__.items()
        if name in options and name not in signature.parameters
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared])
    for keywords in (ScoreKeywords, RowKeywords, JobKeywords):
        if keywords.__optional_keys__ <= options.keys():
            function.__doc__ = f"{function.__doc__}{keywords.__doc__}"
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
        from xentcli.ops.table import parse_options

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
    return full_signature(call)
