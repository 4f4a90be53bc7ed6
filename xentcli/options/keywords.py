"""Messages are written with the command line's flags. A Python caller is shown keywords instead."""

import re

from xentcli.options.jobs import JOBS

# A flag that stands as a word of its own, and perhaps the word after it.
FLAG = re.compile(r"(?<![^\s(])(-o|--[a-z][a-z-]*[a-z])(?![\w/=-]|\.\w)(?: ([\w.-]*\w))?")
NUMBER = re.compile(r"-?[0-9.]+(e-?[0-9]+)?")


def with_keywords(message: str) -> str:
    """`add --shift, or --axis 0` becomes `add shift=True, or axis=0`."""
    return FLAG.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    flag, following = match.groups("")
    name = "output" if flag == "-o" else flag[2:].replace("-", "_")
    options = [job.declared()[name] for job in JOBS.values() if name in job.declared()]
    if not options:
        return match[0]
    is_choice = any(following in option.choices for option in options if option.kind == "value")
    if options[0].kind == "flag":
        name += "" if following == "must" else "=True"
    elif NUMBER.fullmatch(following):
        return f"{name}={following}"
    elif is_choice or following[:1].isdigit():
        return f"{name}='{following}'"
    return f"{name} {following}".rstrip()
