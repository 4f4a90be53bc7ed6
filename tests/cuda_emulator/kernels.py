"""Builds a kernel's CUDA source with g++, and launches it."""

import ctypes
import re
from functools import cache, cached_property

from cuda_emulator import machine
from cuda_emulator.building import HERE, built
from cuda_emulator.machine import CudaError

INTRINSICS = (HERE / "intrinsics.h").read_text()
# No contraction, as under NVRTC's --fmad=false. A misaligned access stops the process, as it stops a GPU.
FLAGS = (
    *("-O1", "-mf16c", "-mfma", "-msse4.1", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsanitize=alignment,shift-exponent,bounds", "-fsanitize-undefined-trap-on-error"),
)
# C++ for each asm statement of prelude_cuda.h, by its instruction.
FOR_PTX = {
    "cvt.f32.f16": "value = bits_as<_Float16>((u16)bits);",
    "cvt.rn.f16.f32": "bits = rounded_to_half(value);",
    "cvt.rn.bf16x2.f32": "bits = rounded_to_bfloat(low) | rounded_to_bfloat(high) << 16;",
    "ex2.approx.ftz.f32": "value = approximate_exp2(exponent);",
    "prefetch.L2": "(void)*(volatile const u8 *)at;",
    "cp.async.cg.shared.global": "emulated_fetch(to, from);",
    "cp.async.wait_all": "emulated_await();",
}
ASM = re.compile(r'asm(?: volatile)?\("([\w.]+).*?\);(?= }|\n)', re.DOTALL)
ENTRY = """
extern "C" {{
int argument_bytes = sizeof(Call);
void entry(const void *bytes) {{ Call call; memcpy(&call, bytes, sizeof call); {kernel}(call); }}
}}
"""
# What a launch may have unless the kernel's limit is raised, and the longest argument.
DEFAULT_SHARED_BYTES, MOST_ARGUMENT_BYTES = 48 << 10, 4096


@cache
def scheduler():
    library = ctypes.CDLL(built(INTRINSICS + (HERE / "threads.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def for_host(cuda, kernel):
    source = ASM.sub(lambda statement: FOR_PTX[statement[1]], cuda)
    source = source.replace("extern __shared__ uint4 shared_words[];", "")
    source = source.replace("((type *)(address))", "((type *)ON_HOST(address))")
    return INTRINSICS + source + ENTRY.format(kernel=kernel)


class Function:
    def __init__(self, source, name):
        self._source, self._name, self._device = source, name, machine.use_device()
        self._most_threads = int(re.search(r"#define MAX_THREADS (\d+)", source)[1])
        self.ptr, self.most_shared_bytes = machine.new_handle(self), DEFAULT_SHARED_BYTES

    @cached_property
    def _library(self):
        scheduler()  # first, since kernels link to it
        return ctypes.CDLL(built(for_host(self._source, self._name), *FLAGS))

    def __call__(self, grid, block, args, shared_mem, stream):
        # CuPy launches one group where it is asked for none.
        groups, threads, argument = max(1, int(grid[0])), int(block[0]), args[0].tobytes()
        if groups >= 2**31 or threads > self._most_threads or threads % 32:
            raise CudaError(f"{self._name} cannot have {groups} groups of {threads} threads")
        if shared_mem > self.most_shared_bytes or len(argument) > MOST_ARGUMENT_BYTES:
            raise CudaError(f"{self._name} has too much shared memory, or too long an argument")
        if not machine.thread.device == self._device == stream.device_id:
            raise CudaError(f"{self._name}, its stream and the calling thread are not on one GPU")
        if machine.record:
            machine.record.launches[self._name] += 1
            machine.record.groups[self._name] += groups
        if not machine.computes(self._name):
            return stream.queue.put(lambda: None)
        library = self._library
        if len(argument) != ctypes.c_int.in_dll(library, "argument_bytes").value:
            raise CudaError(f"the argument of {self._name} is not as long as its struct")

        def run():
            if problem := scheduler().launch(library.entry, argument, groups, threads, int(shared_mem)):
                raise CudaError(f"{self._name}: {problem.decode()}")

        stream.queue.put(run)
