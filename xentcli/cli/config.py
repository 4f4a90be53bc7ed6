"""Config files: TOML or YAML, checked whole before any step runs."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from xentcli.errors import UsageError
from xentcli.ops.run import Config, Step
from xentcli.ops.table import numbers_of, parse_options
from xentcli.options import values
from xentcli.options.common import LAYOUT_OPTIONS, RunOptions, unknown
from xentcli.options.jobs import JOBS
from xentcli.stores.paths import is_url, suffix

MAX_BYTES = 1 << 20


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        """Every scalar stays text, to be parsed as on the command line: `no` may name a file."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise UsageError(f"{twice[0]} is given twice near line {node.start_mark.line + 1}; keep one")
            mapping = super().construct_mapping(node, deep)
            merged = mapping.pop("<<", [])
            for base in merged if isinstance(merged, list) else [merged]:
                mapping = _table(base, "what << merges") | mapping
            return mapping

        def construct_scalar(self, node: Any) -> Any:
            return None if not node.style and node.value in ("", "~", "null") else node.value

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>", ', "at ").split())) from None


def _load(path: str) -> Any:
    parsers: dict[str, Any] = {".toml": tomllib.loads, ".yaml": _parse_yaml, ".yml": _parse_yaml}
    if suffix(path) not in parsers:
        raise UsageError("a config file's name ends in .toml, .yaml or .yml")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError("it is past the limit of 1 MiB; split it")
        return parsers[suffix(path)](text)
    except OSError as error:
        raise UsageError(f"{error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        backslash = re.search(r'"[^"\n]*\\', text)
        hint = "write paths with / or in single quotes" if backslash else "correct its syntax"
        raise UsageError(f"{error}; {hint}") from None


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a table of keys and values")
    table = {key.replace("-", "_"): entry for key, entry in value.items()}
    if len(table) < len(value):
        twice = next(key for key in value if "-" in key and key.replace("-", "_") in value)
        raise UsageError(f"{twice} is given twice, once with _; keep one")
    return table


def _expanded(value: Any) -> Any:
    def from_environment(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UsageError(f"${{{match[1]}}} is not set; export it before the run")
        return os.environ[match[1]]

    if isinstance(value, list):
        return [entry if isinstance(entry, list) else _expanded(entry) for entry in value]
    return re.sub(r"\$\{([^}]*)\}", from_environment, value) if isinstance(value, str) else value


def _values(command: str, table: Mapping[str, Any], folder: str) -> dict[str, Any]:
    given = {key: _expanded(value) for key, value in table.items()}
    for key, option in JOBS[command].declared().items():
        if option.kind in ("argument", "input", "output") and given.get(key) is not None:
            try:
                path = values.path(given[key])
            except ValueError:
                raise UsageError(f"{key} must be a path, not {given[key]!r:.80}") from None
            # A config from Windows separates folders with backslashes.
            path = path if os.path.lexists(os.path.join(folder, path)) else path.replace("\\", "/")
            given[key] = path if is_url(path) else os.path.join(folder, path)
    return JOBS[command].parse_values(given)


def _for_step(command: str, shared: dict[str, Any], in_place: bool) -> dict[str, Any]:
    """Of values that are meant for many steps, those that apply to this one."""
    applying = {key: value for key, value in shared.items() if not (in_place and key in LAYOUT_OPTIONS)}
    if "fail_if" in applying:
        applying["fail_if"] = [c for c in applying["fail_if"] if c.key in numbers_of(command)]
        if not applying["fail_if"]:
            del applying["fail_if"]
    return applying


def _step(number: int, table: Any, defaults: dict[str, Any], overrides: dict[str, Any], folder: str) -> Step:
    with _within(f"step {number}"):
        own = _table(table, "it")
    name, command = own.pop("name", None), own.pop("command", None)
    label = f"step {number}" + ("" if name is None else f" ({name})")
    with _within(label):
        if not isinstance(command, str) or command not in JOBS:
            raise (
                unknown("command", command, JOBS)
                if command
                else UsageError(f"it needs a command: {', '.join(JOBS)}")
            )
        inherited = _values(
            command, {k: v for k, v in defaults.items() if k in JOBS[command].declared()}, folder
        )
        own = _values(command, own, folder)
        in_place = (inherited | own).get("in_place", False)
        given = _for_step(command, inherited, in_place) | own | _for_step(command, overrides, in_place)
        return Step(label, None if name is None else str(name), parse_options(command, given))


def read_config(given: Any, options: Mapping[str, Any]) -> Config:
    """`options` override the file's."""
    overrides = RunOptions.parse_values(options)
    try:
        path = values.path(given)
    except ValueError:
        raise UsageError("CONFIG must be a path") from None
    with _within(path):
        document = _table(_load(path) or {}, "the file")
        for key in document.keys() - {"defaults", "steps"}:
            raise unknown("key", key, ("defaults", "steps"))
        defaults, tables = _table(document.get("defaults") or {}, "defaults"), document.get("steps")
        if not isinstance(tables, list) or not tables:
            raise UsageError("it has no list of steps; add one, in TOML as [[steps]]")
        folder = os.path.dirname(path)
        with _within("defaults"):
            for key, value in defaults.items():
                command = next((name for name, job in JOBS.items() if key in job.declared()), None)
                if command is None:
                    raise unknown(
                        "key", key, dict.fromkeys(name for job in JOBS.values() for name in job.declared())
                    )
                _values(command, {key: value}, folder)
        steps = [_step(number, table, defaults, overrides, folder) for number, table in enumerate(tables, 1)]
        known = dict.fromkeys(key for step in steps for key in numbers_of(step.options.command))
        inherited = RunOptions.parse_values({"fail_if": _expanded(defaults.get("fail_if"))})
        for condition in (*inherited.get("fail_if", ()), *overrides.get("fail_if", ())):
            if condition.key not in known:
                raise unknown("--fail-if key", condition.key, known)
    return Config(path, steps)
