"""Failures that are reported as one message, each with its exit status."""

from xentcli.printable import printable, redacted

# What parsing and then using JSON raises if it is not what was expected.
JSON_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class XentError(Exception):
    """A job failed. The message names the file, the cause and the remedy."""

    exit_status = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))

    def __str__(self) -> str:
        return printable(super().__str__())


class UsageError(XentError):
    """The command line, config file or keyword arguments are wrong."""

    exit_status = 2


class BadInputError(XentError):
    """The data is refused. No `--resume` could finish the job, so its scratch files are removed."""


class ChangedError(XentError):
    """`--resume` is refused, because the inputs or options differ from those in the journal."""

    # The path of that journal.
    journal: str


class ThresholdError(XentError):
    """A `--fail-if` condition held; the outputs are published all the same."""

    exit_status = 3


class Stopped(BaseException):
    """SIGINT or SIGTERM. Not KeyboardInterrupt, which click would turn into exit status 1."""

    def __init__(self, number: int) -> None:
        self.number = number


def doubt_error(message: str) -> BadInputError:
    """Refuses inputs that look like a mistake. The message names the cause, then the remedy.

    Do not raise it under --as-given, nor for damaged data, which is always an error.
    """
    return BadInputError(f"{message}. To take the inputs as they are, add --as-given")
