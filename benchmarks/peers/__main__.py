import json
import sys
from importlib import import_module

from peers import streaming


def main(peer: str, job: str, *paths: str) -> float | None:
    if peer == "floor":
        return getattr(import_module("peers.floor"), job)(*paths)
    if peer in ("dask", "zarr-python"):
        return getattr(import_module("peers.through_zarr"), f"{job}_by_{peer.replace('-', '_')}")(*paths)
    kernels = import_module(f"peers.with_{peer.replace('-', '_')}")
    return getattr(streaming, job)(kernels, *paths)


print(json.dumps({"loss_mean": main(*sys.argv[1:])}))
