"""The `xent` process: signals, one message for a failure, and the exit status."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

from xentcli.errors import Stopped, XentError


def _stop(number: int, frame: Any) -> NoReturn:
    # A second signal ends the process at once, which is as safe as kill -9.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda again, _: os._exit(128 + again))
    raise Stopped(number)


def _report(message: str, error: BaseException) -> None:
    print(". ".join([message, *getattr(error, "__notes__", [])]), file=sys.stderr)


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


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    # xent calls no BLAS, whose idle threads would spin on the cores that it needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        status = _run()
    except XentError as error:
        _report(f"error: {error}", error)
        status = error.exit_status
    except Stopped as error:
        _report(f"stopped by {signal.Signals(error.number).name}", error)
        status = 128 + error.number
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Without the interpreter's teardown, next to no time passes between the journal's end and ours.
    os._exit(status)


if __name__ == "__main__":
    main()
