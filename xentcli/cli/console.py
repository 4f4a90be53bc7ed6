"""The process's two streams. This imports next to nothing, so that it can report the earliest failure."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

from xentcli.printable import printable

# A shorter result goes out in one write, so that a reader such as `head` cannot close the pipe within it.
CHARACTERS_AT_ONCE = 1 << 16


class Console:
    """Stdout gets one result: the summary, or under --json the error that came in its place."""

    def __init__(self, arguments: Sequence[str]) -> None:
        # A guess until the options are parsed, because parsing them may be what fails.
        self.as_json = "--json" in takewhile(lambda word: word != "--", arguments)
        self._has_result = False
        # How far the job has got, as the end of "stopped by SIGTERM ...".
        self.position = ""

    def say(self, prefix: str, message: str, style: str = "") -> None:
        """On a terminal the prefix has that style, and lines break between words. A log gets one line."""
        line = printable(prefix + message)
        # A log that cannot be written is no reason for a job to fail.
        with suppress(OSError):
            if not (prefix and sys.stderr.isatty()):
                sys.stderr.write(line + "\n")
                return
            from textwrap import fill

            from rich import console, text

            screen = console.Console(stderr=True)
            wrapped = text.Text(
                fill(
                    line, screen.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
                )
            )
            wrapped.stylize(style, 0, len(prefix.rstrip()))
            screen.print(wrapped, soft_wrap=True)

    def result(self, pieces: Iterable[str]) -> None:
        text = ""
        for piece in pieces:
            if len(text) > CHARACTERS_AT_ONCE:
                self._has_result = True
                sys.stdout.write(text)
                text = ""
            text += piece
        self._has_result = True
        sys.stdout.write(text + "\n")
        sys.stdout.flush()

    def fail(self, message: str, prefix: str = "error: ") -> None:
        self.say(prefix, message, "bold red")
        self.fail_in_json(message)

    def fail_in_json(self, message: str) -> None:
        if self.as_json and not self._has_result:
            import json

            with suppress(OSError):
                self.result([json.dumps({"error": printable(message)})])
