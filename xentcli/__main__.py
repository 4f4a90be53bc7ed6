"""The `xent` process: signals, one message for a failure, and the exit status."""

import gc
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import NoReturn

from xentcli.cli.console import Console
from xentcli.errors import Stopped, XentError

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, RuntimeError):
            stream.flush()
    # Skip the interpreter's teardown: a kill during it would report a finished job as failed.
    os._exit(status)


def _with_notes(message: str, error: BaseException | None) -> str:
    return ". ".join([message, *getattr(error, "__notes__", [])])


def _exit_stopped(console: Console, number: int, error: BaseException | None = None) -> NoReturn:
    message = f"stopped by {signal.Signals(number).name} {console.position}".rstrip()
    # A stream raises RuntimeError if the signal came in the middle of a write to it.
    with suppress(RuntimeError):
        console.fail(_with_notes(message, error), prefix="")
    _exit(128 + number)


def _stop(console: Console, number: int, frame: object) -> NoReturn:
    _received.append(number)
    # A second signal ends the process at once, which is as safe as kill -9.
    for each in STOPPING_SIGNALS:
        signal.signal(each, lambda again, _: _exit_stopped(console, again))
    raise Stopped(number)


def _unraisable(console: Console, details: "sys.UnraisableHookArgs") -> None:
    # Python drops an exception that is raised within a finaliser, and the job would go on.
    if isinstance(details.exc_value, Stopped):
        _exit_stopped(console, details.exc_value.number)
    sys.__unraisablehook__(details)


def _run(console: Console) -> int:
    # Collecting garbage while modules load finds none, and takes a tenth of a short job.
    gc.disable()
    from xentcli.cli.job import parse_plain_line, perform_job
    from xentcli.ops.table import operation

    if (values := parse_plain_line(sys.argv[1:])) is not None:
        operation(sys.argv[1])
    gc.freeze()
    gc.enable()
    if values is not None:
        perform_job(sys.argv[1], console, **values)
        return 0
    from xentcli.cli.commands import dispatch

    return dispatch(console)


def _prepare_process() -> None:
    # Idle BLAS threads would spin on the cores that xent's own threads need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Python has None for a stream that was closed, as by `>&-`.
    stdout = sys.stdout.fileno() if sys.stdout else os.open(os.devnull, os.O_WRONLY)
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    # A finished job must not fail because the locale cannot spell a name. And with this buffer a summary
    # goes out in one write, so that a reader such as `head` cannot close the pipe within it.
    sys.stdout = open(stdout, "w", 1 << 16, sys.stderr.encoding, "backslashreplace", closefd=False)  # noqa: SIM115


def main() -> NoReturn:
    _prepare_process()
    console = Console(sys.argv[1:])
    sys.unraisablehook = partial(_unraisable, console)
    try:
        for number in STOPPING_SIGNALS:
            signal.signal(number, partial(_stop, console))
        _exit(_run(console))
    except BaseException as error:
        # The error's type says nothing: an import that a signal interrupts may raise an error of its own.
        if _received:
            _exit_stopped(console, _received[0], error)
        # The job is over, and a signal could only spoil the message.
        for number in STOPPING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if isinstance(error, XentError):
            console.fail(_with_notes(str(error), error))
            _exit(error.exit_status)
        if isinstance(error, Exception):
            console.fail_in_json(f"a fault in xent itself: {type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main()
