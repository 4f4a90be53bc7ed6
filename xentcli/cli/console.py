"""The process's two streams. This imports next to nothing, so that it can report the earliest failure."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from xentcli.printable import printable, redacted


class Console:
    """Stdout gets one result: the summary, or under --json the error that came in its place."""

    def __init__(self, arguments: Sequence[str]) -> None:
        # A guess until the options are parsed, because parsing them may be what fails.
        self.as_json = "--json" in takewhile(lambda word: word != "--", arguments)
        self._has_result = False
        # How far the job has got, as the end of "stopped by SIGTERM ...".
        self.position = ""

    def say(self, line: str) -> None:
        """A log that cannot be written is no reason for a job to fail."""
        with suppress(OSError):
            sys.stderr.write(printable(line) + "\n")

    def result(self, text: str) -> None:
        self._has_result = True
        # In one write, so that a reader such as `head` cannot close the pipe before the newline.
        sys.stdout.write(redacted(text) + "\n")
        sys.stdout.flush()

    def fail(self, message: str, prefix: str = "error: ") -> None:
        self.say(prefix + message)
        self.fail_in_json(message)

    def fail_in_json(self, message: str) -> None:
        if self.as_json and not self._has_result:
            import json

            with suppress(OSError):
                self.result(json.dumps({"error": printable(message)}))
