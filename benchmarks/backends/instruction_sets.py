"""The builds of the CPU core."""

from xentcli.backends.cpu import CpuBackend


def cpu_paths() -> list[str]:
    """The instruction sets that the core can use on this processor, best first."""
    return list(CpuBackend().usable)
