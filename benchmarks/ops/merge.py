"""`xent merge`, as a whole process."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from harness.checks import check_copy, check_layout, spread
from harness.files import Scale, stored
from harness.job import Job
from harness.on_disk import FASTEST_FLOOR, on_disk
from harness.processes import Summary, script
from harness.race import ALL_PEERS, DIRECT_FLOOR, FLOOR, Contender, Race
from harness.rows import Bench, row
from peers.writing import HAS_DIRECT
from safetensors import safe_open
from safetensors.numpy import save_file

CHECKPOINTS = 8
# A transformer of 250 million parameters.
VOCABULARY, WIDTH, HIDDEN, LAYERS = 32_000, 1024, 2816, 17


def shapes(scale: Scale) -> dict[str, tuple[int, ...]]:
    layer = {f"attention.{name}": (scale.of(WIDTH), WIDTH) for name in "qkvo"}
    layer |= {f"mlp.{name}": (scale.of(HIDDEN), WIDTH) for name in ("gate", "up", "down")}
    layer |= {f"{name}.norm": (WIDTH,) for name in ("attention", "mlp")}
    layers = {f"layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in layer.items()}
    return {"embeddings.weight": (scale.of(VOCABULARY), WIDTH), **layers}


@stored("checkpoints")
def checkpoints(folder: Path, scale: Scale) -> None:
    folder.mkdir()
    random = np.random.default_rng(7)
    # Each tensor is another stretch of one pool, which saves drawing two billion values.
    pool = (0.02 * random.standard_normal(2 * VOCABULARY * WIDTH, np.float32)).astype(ml_dtypes.bfloat16)
    for number in range(CHECKPOINTS):
        members = {
            key: pool[random.integers(len(pool) // 2) :][: np.prod(shape)].reshape(shape)
            for key, shape in shapes(scale).items()
        }
        save_file(members, folder / f"{number}.safetensors", {"format": "pt"})


def check_mean(job: Job, summary: Summary) -> None:
    output, *inputs = (safe_open(path, "numpy") for path in (job.outputs["output"], *job.inputs))
    keys = inputs[0].keys()
    assert output.keys() == keys
    for key in (keys[at] for at in spread(len(keys), 12)):
        actual = output.get_tensor(key)
        check_layout(actual, inputs[0].get_tensor(key))
        at = spread(actual.size, 10_007)
        terms = np.array([file.get_tensor(key).reshape(-1)[at] for file in inputs]).astype(np.float64)
        mean = terms.mean(axis=0)
        # Half a unit in bfloat16's last place, and room for a peer's float32 sums.
        bound = 2.0**-8 * np.abs(mean) + 2.0**-21 * np.abs(terms).max(axis=0)
        assert (np.abs(actual.reshape(-1)[at].astype(np.float64) - mean) <= bound).all()


@row("merge")
def soup(bench: Bench) -> Race:
    inputs, output = tuple(sorted(checkpoints(bench.scale).iterdir())), bench.out / "soup.safetensors"
    job = Job("merge of 8 checkpoints of 500 MB, bfloat16", "merge", inputs, check_mean, {"output": output})

    def without_xent(way: str) -> Summary:
        return script(way, output, *inputs, module="peers.merging")

    ways = {FLOOR: "floor"} | ({DIRECT_FLOOR: "direct_floor"} if HAS_DIRECT else {})
    others = {
        name: Contender(partial(without_xent, way), lambda _: check_copy(inputs[0], output))
        for name, way in ways.items()
    }
    rivals = [FASTEST_FLOOR]
    if "torch" in bench.peers:
        others["torch"] = Contender(
            partial(without_xent, "with_torch"), partial(check_mean, job), is_peer=True
        )
        rivals.append(ALL_PEERS)
    return on_disk(bench, job, *rivals, others=others, floor=False)
