"""Builds CUDA kernels with NVRTC, which needs no GPU, and keeps them on disk.

CuPy's RawKernel is not used: it always flushes subnormals to zero, which `update` must not.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from xentcli.backends.device.program import Program
from xentcli.errors import XentError

WARP = 32
MAX_THREADS = 512
# The compiler would fuse different multiply-adds in different builds, which changes the results' bits.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")
INSTALL = "in xent's folder run pip install '.[cuda13]', or '.[cuda12]' for a driver older than 580"


class Build(NamedTuple):
    image: bytes
    log: str


def load_nvrtc() -> Any:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise XentError(f"the cuda backend needs CuPy and NVRTC ({reason}); {INSTALL}") from None
    return nvrtc


def target_for(capability: int) -> str:
    """Chooses machine code if NVRTC knows the GPU. A newer GPU gets PTX, which its driver compiles."""
    known = load_nvrtc().getSupportedArchs()
    if capability < min(known):
        raise XentError(
            f"this NVRTC cannot build for a GPU of compute capability {capability / 10}; "
            "install the cuda12 extra in place of cuda13, or use another --device"
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(a for a in known if a < capability)}"


def cuda_source(program: Program) -> str:
    return program.source("prelude_cuda.h", WARP, MAX_THREADS, has_float64=True)


def compile_program(program: Program, target: str, *options: str) -> Build:
    nvrtc = load_nvrtc()
    handle = nvrtc.createProgram(cuda_source(program), f"{program.kernel}.cu", (), ())
    try:
        nvrtc.compileProgram(handle, (*OPTIONS, f"--gpu-architecture={target}", *options))
        image = nvrtc.getCUBIN(handle) if target.startswith("sm_") else nvrtc.getPTX(handle)
        return Build(image, nvrtc.getProgramLog(handle))
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(handle).strip()
        raise XentError(f"NVRTC could not build {program.kernel} for {target}: {log}; {INSTALL}") from None
    finally:
        nvrtc.destroyProgram(handle)


def cached_image(program: Program, target: str) -> bytes:
    """Compiles the program unless it is in the cache. A damaged or read-only cache only costs time."""
    recipe = repr((cuda_source(program), OPTIONS, target, load_nvrtc().getVersion()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "xentcli"
    path = folder / f"{program.kernel}-{target}-{hashlib.sha256(recipe.encode()).hexdigest()[:24]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    image = compile_program(program, target).image
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.replace(file.name, path)
    return image
