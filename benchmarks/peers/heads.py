"""Hidden states times a head without xent: `python -m peers.heads WAY HIDDEN HEAD [LABELS]`.

All but PyTorch's own function give every core bands of rows, and multiply them by tiles of the head that
stay in the cache.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MOST_BAND_ROWS, TILE_CLASSES = 4096, 1024


def over_bands(function, rows: int) -> list:
    step = min(MOST_BAND_ROWS, -(-rows // CORES))
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(function, (slice(start, start + step) for start in range(0, rows, step))))


def product(hidden: np.ndarray, head: np.ndarray) -> None:
    """The float32 product alone, thrown away."""

    def multiply(rows: slice) -> None:
        band = hidden[rows]
        logits = np.empty((len(band), TILE_CLASSES), np.float32)
        for start in range(0, len(head), TILE_CLASSES):
            tile = head[start : start + TILE_CLASSES]
            np.matmul(band, tile.T, out=logits[:, : len(tile)])

    over_bands(multiply, len(hidden))


def torch_loss(hidden: np.ndarray, head: np.ndarray, labels: np.ndarray, onednn: bool = False) -> float:
    """The mean loss, from a running logsumexp over the tiles."""
    import torch

    torch.set_num_threads(1)
    states, weights, classes = map(torch.from_numpy, (hidden, head, labels))

    def summed(rows: slice) -> float:
        band = states[rows]
        buffer, total = torch.empty(len(band) * TILE_CLASSES), torch.full((len(band),), -torch.inf)
        for tile in weights.split(TILE_CLASSES):
            if onednn:
                logits = torch.ops.mkldnn._linear_pointwise(band, tile, None, "none", [], "")
            else:
                logits = torch.mm(band, tile.T, out=buffer[: len(band) * len(tile)].view(len(band), -1))
            top = logits.amax(1, keepdim=True)
            total = torch.logaddexp(total, logits.sub_(top).exp_().sum(1).log_() + top[:, 0])
        return (total - (band * weights[classes[rows]]).sum(1)).sum(dtype=torch.float64).item()

    return sum(over_bands(summed, len(hidden))) / len(hidden)


def torch_onednn_loss(hidden: np.ndarray, head: np.ndarray, labels: np.ndarray) -> float:
    """Through a private operator of torch.compile's. On AMD processors it is far faster than `torch.mm`."""
    return torch_loss(hidden, head, labels, onednn=True)


def torch_function(hidden: np.ndarray, head: np.ndarray, labels: np.ndarray, **options) -> float:
    """With no options it takes all logits at once."""
    import torch

    torch.set_num_threads(CORES)
    chunking = torch.nn.LinearCrossEntropyOptions(**options) if options else None
    tensors = map(torch.from_numpy, (hidden, head, labels))
    with torch.no_grad():
        return torch.nn.functional.linear_cross_entropy(*tensors, options=chunking).item()


def torch_function_chunked(hidden: np.ndarray, head: np.ndarray, labels: np.ndarray) -> float:
    return torch_function(hidden, head, labels, chunking_method="auto")


if __name__ == "__main__":
    way, *paths = sys.argv[1:]
    mean = globals()[way](*(np.load(path, mmap_mode="c") for path in paths))
    print(json.dumps({"loss_mean": mean}), flush=True)
    # PyTorch is slow to shut down.
    os._exit(0)
