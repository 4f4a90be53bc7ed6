"""From a config file to its steps, all of which are checked before the first runs."""

import io
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from xentcli.errors import UsageError
from xentcli.ops.table import JOBS, fail_if_keys, parse_options
from xentcli.ops.wording import step_label
from xentcli.options import values
from xentcli.options.common import LAYOUT_OPTIONS, Options, RunOptions, unknown
from xentcli.stores.formats.model_folder.files import is_model_folder
from xentcli.stores.paths import absolute, ancestors, contains, is_url, suffix

Table = dict[str, Any]
MAX_BYTES = 1 << 20


class ConfigStep(NamedTuple):
    # "step 2", with its name if it has one.
    label: str
    name: str | None
    options: Options

    @property
    def reads(self) -> list[str]:
        return [absolute(path) for path in self.options.input_tensors().values()]

    @property
    def in_place(self) -> bool:
        return self.options.rewritten is not None

    @property
    def writes(self) -> list[str]:
        if not self.in_place:
            return [absolute(path) for path in self.options.outputs().values()]
        params = absolute(self.options.rewritten)
        # A model folder is replaced whole, even if only one member is updated.
        is_member = suffix(params) not in (".npy", ".safetensors", ".zarr") and not os.path.lexists(params)
        return [folder if is_member and is_model_folder(folder := os.path.dirname(params)) else params]


def touches(path: str, others: Iterable[str]) -> bool:
    """Whether a write to one could change the other. Either may be a pattern, or lie inside the other."""
    return any(_covers(path, other) or _covers(other, path) for other in others)


def _covers(outer: str, inner: str) -> bool:
    return contains(outer, inner) or any(fnmatchcase(path, outer) for path in (inner, *ancestors(inner)))


class Config(NamedTuple):
    path: str
    steps: list[ConfigStep]

    @property
    def options(self) -> RunOptions:
        """The options that hold for the whole run if any step has them."""
        flags = ("json", "quiet", "dry_run", "resume")
        given: Table = {flag: any(getattr(step.options, flag) for step in self.steps) for flag in flags}
        intervals = filter(None, (step.options.progress_every for step in self.steps))
        return RunOptions(given | {"progress_every": min(intervals, default=None)})


def read_config(given: object, options: Mapping[str, Any]) -> Config:
    """`options` override those in the file, except `fail_if`, which adds to the file's conditions."""
    overrides = RunOptions.parse_values(options)
    try:
        path = values.path(given)
    except ValueError:
        raise UsageError("CONFIG must be a path") from None
    with _within(path):
        document, folder = _read_document(path), os.path.dirname(path)
        for key in document.keys() - {"defaults", "steps"}:
            raise unknown("key", key, ("defaults", "steps"))
        defaults, tables = _as_table(document.get("defaults") or {}, "defaults"), document.get("steps")
        if not isinstance(tables, list) or not tables:
            raise UsageError("it has no list of steps; add one, in TOML as [[steps]]")
        with _within("defaults"):
            keys = dict.fromkeys(name for job in JOBS.values() for name in job.declared())
            for key in defaults.keys() - keys:
                raise unknown("key", key, keys)
            shared = _parse(RunOptions, {"fail_if": defaults.get("fail_if")}, folder)
        steps = [_step(number, table, defaults, overrides, folder) for number, table in enumerate(tables, 1)]
        known = dict.fromkeys(key for step in steps for key in fail_if_keys(step.options.command))
        for condition in (*shared.get("fail_if", ()), *overrides.get("fail_if", ())):
            if condition.key not in known:
                raise unknown("--fail-if key", condition.key, known)
    return Config(path, steps)


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _step(number: int, table: object, defaults: Table, overrides: Table, folder: str) -> ConfigStep:
    with _within(step_label(number, None)):
        own = _as_table(table, "it")
        name, command = own.pop("name", None), own.pop("command", None)
        if isinstance(name, list | dict) or isinstance(command, list | dict):
            raise UsageError("its name and its command must be text")
        name = None if name is None else str(name)
    with _within(label := step_label(number, name)):
        if not command:
            raise UsageError(f"it needs a command: {', '.join(JOBS)}")
        if command not in JOBS:
            raise unknown("command", command, JOBS)
        job = JOBS[command]
        # A step's own value takes the place of a default, even if it is null.
        inherited = {key: defaults[key] for key in job.declared() if key in defaults and key not in own}
        inherited, own = _parse(job, inherited, folder), _parse(job, own, folder)
        in_place = (inherited | own).get("in_place", False)
        in_file = _applying(command, inherited, in_place) | own
        given = _applying(command, overrides, in_place)
        if "fail_if" in given:
            given["fail_if"] = list(dict.fromkeys([*in_file.get("fail_if", ()), *given["fail_if"]]))
        return ConfigStep(label, name, parse_options(command, in_file | given))


def _applying(command: str, shared: Table, in_place: bool) -> Table:
    """Selects, from values that all steps share, those that apply to this step."""
    applying = {key: value for key, value in shared.items() if not (in_place and key in LAYOUT_OPTIONS)}
    conditions = [c for c in applying.pop("fail_if", ()) if c.key in fail_if_keys(command)]
    return applying | ({"fail_if": conditions} if conditions else {})


def _parse(job: type[Options], table: Table, folder: str) -> Table:
    """Parses the options, fills in variables, and resolves paths against the config's folder."""
    parsed = job.parse_values({key: _expanded(value) for key, value in table.items()})
    for key, value in parsed.items():
        if (option := job.declared()[key]).kind == "outputs":
            parsed[key] = {name: _located(key, place, folder) for name, place in value.items()}
        elif option.is_path:
            parsed[key] = _located(key, value, folder)
    return parsed


def _expanded(value: object, depth: int = 0) -> object:
    def from_environment(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UsageError(f"${{{match[1]}}} is not set; export it before the run")
        return os.environ[match[1]]

    if isinstance(value, list | dict) and depth:
        # With YAML's aliases, a few lines of nested lists can stand for billions of values.
        raise UsageError("a list or table holds another, which no option takes; correct its syntax")
    if isinstance(value, list):
        return [_expanded(entry, depth + 1) for entry in value]
    if isinstance(value, dict):
        return {key: _expanded(entry, depth + 1) for key, entry in value.items()}
    return re.sub(r"\$\{([^}]*)\}", from_environment, value) if isinstance(value, str) else value


def _located(key: str, value: object, folder: str) -> Any:
    if isinstance(value, values.Tensors):
        return values.Tensors(_located(key, each, folder) for each in value)
    if not isinstance(value, str):
        raise UsageError(f"{key} must be a path, not {values.shown(value)}")
    # A config from Windows separates folders with backslashes.
    path = value.replace("\\", "/")
    return path if is_url(path) else os.path.join(folder, path)


def _as_table(value: object, what: str) -> dict[str, Any]:
    """The value, which must be a table, with `-` in its keys turned into `_`."""
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a table of keys and values")
    table = {key.replace("-", "_"): entry for key, entry in value.items()}
    if len(table) < len(value):
        counts = Counter(key.replace("-", "_") for key in value)
        raise UsageError(f"{counts.most_common(1)[0][0]} is given twice, with - and with _; keep one")
    return table


def _parse_yaml(text: str) -> object:
    import yaml

    class Loader(yaml.BaseLoader):
        """Every scalar stays text, to be parsed as on the command line: `no` may name a file."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            line = node.start_mark.line + 1
            if not all(
                isinstance(key, yaml.ScalarNode) and self.construct_scalar(key) for key, _ in node.value
            ):
                raise UsageError(f"a key near line {line} is not a word; correct its syntax")
            for key, count in Counter(key.value for key, _ in node.value).most_common(1):
                if count > 1:
                    raise UsageError(f"{key} is given twice near line {line}; keep one")
            mapping = super().construct_mapping(node, deep)
            merged = mapping.pop("<<", [])
            table = _as_table(mapping, "it")
            for base in merged if isinstance(merged, list) else [merged]:
                table = _as_table(base, "what << merges") | table
            return table

        def construct_scalar(self, node: Any) -> Any:
            return None if not node.style and node.value in ("", "~", "null") else node.value

    try:
        # From a stream, so that an error quotes no part of the line, which may hold a password.
        return yaml.load(io.StringIO(text), Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<file>", ', "at ").split())) from None


def _read_document(path: str) -> Table:
    if suffix(path) not in (".toml", ".yaml", ".yml"):
        raise UsageError("a config file's name ends in .toml, .yaml or .yml")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError("it is past the limit of 1 MiB; split it")
        document = tomllib.loads(text) if suffix(path) == ".toml" else _parse_yaml(text)
        return _as_table(document or {}, "the file")
    except OSError as error:
        raise UsageError(f"{error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise UsageError("its values are nested too deeply; correct its syntax") from None
    except ValueError as error:
        has_quoted_backslash = re.search(r'"[^"\n]*\\', text)
        hint = "write paths with / or in single quotes" if has_quoted_backslash else "correct its syntax"
        raise UsageError(f"{error}; {hint}") from None
