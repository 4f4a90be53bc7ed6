"""The backends by name, each imported only when asked for."""

import copyreg
from functools import cache
from importlib import import_module

from xentcli.backends.protocol import Backend
from xentcli.errors import XentError

MODULES = {
    "cpu": "xentcli.backends.cpu",
    "numpy": "xentcli.backends.numpy",
    "cuda": "xentcli.backends.device.cuda",
    "sycl": "xentcli.backends.device.sycl",
}


@cache
def open_backend(name: str, device: int = 0) -> Backend:
    if device and name in ("cpu", "numpy"):
        raise XentError(f"the {name} backend has no device {device}; drop --device, or use cuda or sycl")
    backend: Backend = import_module(MODULES[name]).open_backend(device)
    backend.name, backend.index = name, device
    # A backend pickles as its name and device, so that each process of a cluster opens its own.
    copyreg.pickle(type(backend), lambda each: (open_backend, (each.name, each.index)))
    return backend


def describe_backends() -> dict[str, dict[str, bool | str]]:
    described: dict[str, dict[str, bool | str]] = {}
    for name, module in MODULES.items():
        try:
            described[name] = {"available": True, "detail": import_module(module).describe()}
        except XentError as error:
            described[name] = {"available": False, "detail": str(error)}
    return described
