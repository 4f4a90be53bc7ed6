"""Reading a TOML or YAML file into plain tables, lists and values."""

import io
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from typing import Any

from xentcli.errors import UsageError
from xentcli.stores.paths import suffix

MAX_BYTES = 1 << 20


def as_table(value: object, what: str) -> dict[str, Any]:
    """With `-` in its keys turned into `_`."""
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
            table = as_table(mapping, "it")
            for base in merged if isinstance(merged, list) else [merged]:
                table = as_table(base, "what << merges") | table
            return table

        def construct_scalar(self, node: Any) -> Any:
            return None if not node.style and node.value in ("", "~", "null") else node.value

    try:
        # From a stream, so that an error quotes no part of the line, which may hold a password.
        return yaml.load(io.StringIO(text), Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<file>", ', "at ").split())) from None


PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}


def read_document(path: str) -> dict[str, Any]:
    if suffix(path) not in PARSERS:
        raise UsageError("a config file's name ends in .toml, .yaml or .yml")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError("it is past the limit of 1 MiB; split it")
        return as_table(PARSERS[suffix(path)](text) or {}, "the file")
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
