import json
import os
import sys
from importlib import import_module


def main(peer: str, job: str, *paths: str) -> float | None:
    if peer == "floor":
        return getattr(import_module("peers.floor"), job)(*paths)
    if peer in ("dask", "zarr-python"):
        return getattr(import_module("peers.through_zarr"), f"{job}_by_{peer.replace('-', '_')}")(*paths)
    kernels = import_module(f"peers.with_{peer.replace('-', '_')}")
    return getattr(import_module("peers.streaming"), job)(kernels, *paths)


# No job multiplies matrices, so NumPy need not start threads for that.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
print(json.dumps({"loss_mean": main(*sys.argv[1:])}), flush=True)
# Outputs are synced by now, and the large libraries are slow to shut down.
os._exit(0)
