"""What the benchmarks' command lines share."""

import argparse
from collections.abc import Sequence


def argument_parser(
    description: str | None, repeats: int | None = None, rows: Sequence[str] = ()
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if rows:
        parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)} (default: all)")
    parser.add_argument("--small", action="store_true", help="tiny inputs, only to see that it runs")
    if repeats:
        parser.add_argument("--repeats", type=int, default=repeats, help=f"timed runs (default: {repeats})")
    return parser


def select(parser: argparse.ArgumentParser, wanted: Sequence[str], rows: Sequence[str]) -> list[str]:
    """The rows named, in their usual order. A name also stands for those that go on after a dash."""

    def matching(name: str) -> list[str]:
        found = [row for row in rows if f"{row}-".startswith(f"{name}-")]
        return found or parser.error(f"no row is called {name}; there are {', '.join(rows)}")

    chosen = {row for name in wanted for row in matching(name)}
    return [row for row in rows if row in chosen or not wanted]
