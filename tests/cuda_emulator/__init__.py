"""Runs the cuda backend, unchanged, on x86-64 Linux with no GPU. docs/gpu.md says what that can show.

| File | Stands for |
|---|---|
| `machine.py` | two GPUs: their memory, and streams that run only when something waits for them |
| `kernels.py`, `intrinsics.h`, `threads.cpp` | NVRTC and launches: g++ builds the real kernel source |
| `cublas.py`, `cublas.cpp` | cuBLAS, and the rounding of Hopper's tensor cores |
| `cupy.py`, `cupy_cuda.py` | the calls of CuPy that xent and its tests make |
"""

import sys


def install():
    """From now on, this process imports the emulator in place of CuPy and cuBLAS."""
    from cuda_emulator import cublas, cupy

    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda, "cuda.pathfinder": cublas})
