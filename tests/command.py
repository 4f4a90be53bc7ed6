"""Runs `xent` in a fork of a process that has done its imports, which take most of a small job's time."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

PRELOADED = (
    "cli.commands",
    "ops.softmax",
    "ops.loss",
    "ops.compare",
    "ops.update",
    "stores.formats.zarr.output",
)


@cache
def _server():
    """It ends when this process does, which closes its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__], **pipes)


def xent(*arguments, status=0):
    """In this process's folder and environment. The result has `stdout` and `stderr`."""
    with tempfile.TemporaryDirectory() as logs:
        request = [list(map(str, arguments)), os.getcwd(), dict(os.environ), logs]
        print(json.dumps(request), file=_server().stdin, flush=True)
        found = int(_server().stdout.readline())
        done = subprocess.CompletedProcess(arguments, found, *(Path(logs, n).read_text() for n in "12"))
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def _serve():
    from xentcli.__main__ import main

    for name in PRELOADED:
        import_module(f"xentcli.{name}")
    for line in sys.stdin:
        arguments, folder, environment, logs = json.loads(line)
        if (child := os.fork()) == 0:
            for descriptor in (1, 2):
                os.dup2(os.open(f"{logs}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment)
            sys.argv[1:] = arguments
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
