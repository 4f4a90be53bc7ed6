"""The process's two streams. This imports next to nothing, so that it can report the earliest failure."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

from xentcli.printable import printable

RED, YELLOW = 31, 33


class Console:
    """Stdout gets one result: the summary, or under --json the error that came in its place."""

    def __init__(self, arguments: Sequence[str]) -> None:
        # A guess until the options are parsed, because parsing them may be what fails.
        self.as_json = "--json" in takewhile(lambda word: word != "--", arguments)
        self._has_result = False
        # How far the job has got, in words that complete "stopped by SIGTERM ...".
        self.position = ""

    def say(self, prefix: str, message: str, colour: int) -> None:
        """Writes to stderr: coloured and wrapped on a terminal, and as one line in a log."""
        text = printable(prefix + message)
        # A log that cannot be written is no reason for a job to fail.
        with suppress(OSError):
            if sys.stderr.isatty():
                from textwrap import fill

                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                text = fill(
                    text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
                )
                if not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
                    text = text.replace(prefix, f"\x1b[1;{colour}m{prefix}\x1b[0m", 1)
            sys.stderr.write(text + "\n")

    def result(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            self._has_result = True
            sys.stdout.write(piece)
        print(flush=True)

    def fail(self, message: str, prefix: str = "error: ") -> None:
        self.say(prefix, message, RED)
        self.fail_in_json(message)

    def fail_in_json(self, message: str) -> None:
        if self.as_json and not self._has_result:
            import json

            with suppress(OSError):
                self.result([json.dumps({"error": printable(message)})])
