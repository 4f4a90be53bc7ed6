"""The `xent` process: signals, one message for a failure, and the exit status."""

import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

from xentcli.errors import Stopped, XentError

_received: list[int] = []


def _stop(number: int, frame: Any) -> NoReturn:
    _received.append(number)
    # A second signal ends the process at once, which is as safe as kill -9.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda again, _: os._exit(128 + again))
    raise Stopped(number)


def _report(message: str, error: BaseException) -> None:
    print(". ".join([message, *getattr(error, "__notes__", [])]), file=sys.stderr)


def _unraisable(details: Any) -> None:
    # Raised within a finaliser, it would be lost, and the job would go on.
    if isinstance(stopped := details.exc_value, Stopped):
        print(f"stopped by {signal.Signals(stopped.number).name}", file=sys.stderr, flush=True)
        os._exit(128 + stopped.number)
    sys.__unraisablehook__(details)


def _run() -> int:
    # Collecting garbage while modules load finds none, and takes a tenth of a short job.
    gc.disable()
    import click

    from xentcli.cli.commands import build

    gc.freeze()
    gc.enable()
    try:
        return int(build().main(prog_name="xent", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code


def _prepare_process() -> None:
    sys.unraisablehook = _unraisable
    # xent calls no BLAS, whose idle threads would spin on the cores that it needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Python has None for a stream that was closed, as by `>&-`.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    # Each output's lock, and each mapped block, holds a descriptor.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def main() -> NoReturn:
    _prepare_process()
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        status = _run()
    except BaseException as error:
        # Not by its type: an import that a signal interrupts may raise an error of its own.
        if _received:
            _report(f"stopped by {signal.Signals(_received[0]).name}", error)
            status = 128 + _received[0]
        elif isinstance(error, XentError):
            _report(f"error: {error}", error)
            status = error.exit_status
        else:
            raise
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Without the interpreter's teardown, next to no time passes between the journal's end and ours.
    os._exit(status)


if __name__ == "__main__":
    main()
