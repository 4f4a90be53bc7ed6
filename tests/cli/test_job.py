"""The quick reading of a command line agrees with click's, or else leaves the line to it."""

import random

from xentcli.cli.commands import build
from xentcli.cli.job import parse_plain_line
from xentcli.ops.table import JOBS

VALUES = ["a.npy", "1", "-1", "", "x=y", "é *", "--json", "-"]
ODD_WORDS = ["--", "-h", "--help", "-o", "-q", "-qo", "-ox.npy", "-o=x", "--out", "--json=1", "--dry_run"]


def random_line(chance, command):
    options = [option for option in JOBS[command].declared().values() if option.kind != "argument"]
    parts = [["x.npy"], ["y.npy"], [chance.choice(ODD_WORDS)]][: chance.randint(0, 3)]
    for option in chance.choices(options, k=chance.randint(0, 8)):
        flag, value = option.spelling, chance.choice(VALUES)
        parts.append([flag] if option.kind == "flag" else chance.choice([[flag, value], [f"{flag}={value}"]]))
    chance.shuffle(parts)
    return [word for part in parts for word in part]


def test_it_agrees_with_click():
    chance, commands, taken = random.Random(0), build().commands, 0
    for command in chance.choices(list(JOBS), k=1000):
        words = random_line(chance, command)
        if (values := parse_plain_line([command, *words])) is not None:
            by_click = commands[command].make_context(command, words).params
            assert values == {
                name: value for name, value in by_click.items() if value not in (None, False, ())
            }
            taken += 1
    assert taken > 150
