"""The xent jobs that are measured, on the inputs that make_data.py writes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure import ROOT

# A power of two would make the product exact, and hide a missing rounding from the check.
SCALE = 0.1
TOP_K = 20


@dataclass(frozen=True)
class Job:
    title: str
    command: str
    inputs: tuple[Path, ...]
    outputs: dict[str, Path] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def keywords(self) -> dict[str, Any]:
        """For the Python call."""
        return self.outputs | self.options

    @property
    def arguments(self) -> list[object]:
        """For the command line."""
        options = (f"--{name.replace('_', '-')}={value}" for name, value in self.keywords.items())
        return [self.command, *self.inputs, *options]


def all_jobs(data: Path, out: Path) -> dict[str, Job]:
    logits, labels, sample = data / "logits.npy", data / "labels.npy", ROOT / "sample_data"
    npy = {"output": out / "output.npy"}

    def update(dtype: str) -> Job:
        inputs = (data / f"params_{dtype}.npy", data / f"update_{dtype}.npy")
        return Job(f"update of 1 GB, {dtype}", "update", inputs, npy, {"op": "sub", "scale": SCALE})

    return {
        "loss": Job("loss, float32", "loss", (logits, labels)),
        "float16": Job("loss, float16", "loss", (data / "logits_float16.npy", labels)),
        "zstd": Job("loss, zstd Zarr", "loss", (data / "logits_zstd.zarr", labels)),
        "short": Job("loss, 20M rows of 10", "loss", (data / "short_logits.npy", data / "short_labels.npy")),
        "backprop": Job("loss with backprop", "loss", (logits, labels), {"backprop": out / "backprop.npy"}),
        "softmax": Job("softmax", "softmax", (logits,), npy),
        "volume": Job(
            "softmax, class-first float16 Zarr volume",
            "softmax",
            (data / "volume.zarr",),
            {"output": out / "output.zarr"},
            {"axis": 0},
        ),
        "update-float32": update("float32"),
        "update-bfloat16": update("bfloat16"),
        "compare": Job("compare with int8 weights", "compare", (logits, data / "logits_int8.npy"), npy),
        "top-k": Job(
            f"softmax, top {TOP_K}",
            "softmax",
            (logits,),
            npy | {"indices": out / "indices.npy"},
            {"top_k": TOP_K},
        ),
        "start-up": Job("loss on the sample", "loss", (sample / "logits.npy", sample / "labels.npy")),
    }
