"""The mean of bfloat16 safetensors files of one layout, without xent: `WAY OUTPUT INPUT...`."""

import json
import os
import sys

import numpy as np

from peers.floor import BLOCK_BYTES
from peers.streaming import DIRECT_THREADS, THREADS, in_threads, scratch, slices
from peers.writing import HAS_DIRECT, synced_file

# Values summed at a time, so that the float32 sums stay in a core's own cache.
PIECE = 1 << 16


def floor(output: str, inputs: list[str], direct: bool = False) -> None:
    """Reads every input, while it writes a copy of the first."""
    first, *others = (np.memmap(path, mode="r") for path in inputs)
    with synced_file(output, len(first), direct) as write:

        def work(part: slice) -> None:
            for other in others:
                np.max(other[part])
            write(first[part], part.start)

        in_threads(work, slices(len(first), BLOCK_BYTES), threads=DIRECT_THREADS if direct else THREADS)


def direct_floor(output: str, inputs: list[str]) -> None:
    floor(output, inputs, direct=True)


def with_torch(output: str, inputs: list[str]) -> None:
    """Sums in float32, which is less exact than xent's float64, and faster."""
    import torch
    from safetensors import safe_open

    torch.set_num_threads(1)
    files = [safe_open(path, "pt") for path in inputs]
    with open(inputs[0], "rb") as file:
        header = file.read(8)
        header += file.read(int.from_bytes(header, "little"))
    entries = json.loads(header[8:])
    # These are views of the mapped files.
    tensors = {key: [file.get_tensor(key).view(-1) for file in files] for key in files[0].keys()}  # noqa: SIM118

    with synced_file(output, os.path.getsize(inputs[0]), HAS_DIRECT) as write:

        def work(block: tuple[str, slice]) -> None:
            key, part = block
            parts = [tensor[part] for tensor in tensors[key]]
            bits = scratch((BLOCK_BYTES // 2,), np.int16)[: len(parts[0])]
            sums, widened = torch.from_numpy(scratch((2, PIECE)))
            means = torch.from_numpy(bits).view(torch.bfloat16)
            for mean, first, *others in zip(*(each.split(PIECE) for each in (means, *parts)), strict=True):
                total, term = sums[: len(first)].copy_(first), widened[: len(first)]
                for other in others:
                    total.add_(term.copy_(other))
                mean.copy_(total.div_(len(parts)))
            write(bits, len(header) + entries[key]["data_offsets"][0] + 2 * part.start)

        write(np.frombuffer(header, np.uint8), 0)
        blocks = [(key, part) for key in tensors for part in slices(len(tensors[key][0]), BLOCK_BYTES // 2)]
        in_threads(work, blocks, threads=DIRECT_THREADS)


if __name__ == "__main__":
    way, output, *inputs = sys.argv[1:]
    globals()[way](output, inputs)
    print("{}", flush=True)
    # PyTorch is slow to shut down.
    os._exit(0)
