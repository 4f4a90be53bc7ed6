"""`xent fit`, as whole processes, to an objective within 1e-4 of the minimum."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness.files import Scale, empty, stored, warm
from harness.processes import MEMORY_ALLOWANCE_MIB, Summary, script, xent, xent_with_peak
from harness.race import XENT, Contender, Race, SlowPeer
from harness.rows import Bench, row
from inputs import hidden_states, language_model
from numpy.lib.format import open_memmap
from safetensors.numpy import load_file

TOLERANCE, MOST_PASSES = 1e-4, 150
COMMON_TOKENS = 19
ROWS, CLASSES, COPIES, ROWS_AT_ONCE = 200_000, 100, 10, 10_000
# In standard deviations, along each axis of the features. About 70 % of the rows can then be told apart.
CLASS_DISTANCE = 0.12
BUDGET_MIB, TIMED_PASSES = 256, 3


@stored("common_tokens.npy")
def common_tokens(path: Path, scale: Scale) -> None:
    """A class for each of the commonest next tokens, and one for all others."""
    tokens = np.load(language_model.labels(scale))
    classes = np.full(tokens.max() + 1, COMMON_TOKENS)
    classes[np.argsort(-np.bincount(tokens), kind="stable")[:COMMON_TOKENS]] = range(COMMON_TOKENS)
    np.save(path, classes[tokens])


@stored("correlated")
def correlated(folder: Path, scale: Scale) -> None:
    """Normal classes with the mean and covariance of distilgpt2's states, as x_0.npy and links to it."""
    states, random = np.load(hidden_states.hidden(scale)), np.random.default_rng(0)
    variances, axes = np.linalg.eigh(np.cov(states.T))
    mixing = (axes * variances.clip(0) ** 0.5).T.astype(np.float32)
    centres = CLASS_DISTANCE * random.standard_normal((CLASSES, len(mixing)), np.float32)
    labels = random.integers(CLASSES, size=scale.of(ROWS))
    folder.mkdir()
    np.save(folder / "y_0.npy", labels)
    features = open_memmap(folder / "x_0.npy", "w+", np.float32, (len(labels), len(mixing)))
    for start in range(0, len(labels), ROWS_AT_ONCE):
        causes = centres[labels[start : start + ROWS_AT_ONCE]]
        causes += random.standard_normal(causes.shape, np.float32)
        features[start : start + ROWS_AT_ONCE] = causes @ mixing + states.mean(axis=0)
    for name in "xy":
        for number in range(1, COPIES):
            (folder / f"{name}_{number}.npy").hardlink_to(folder / f"{name}_0.npy")


def objective_and_bound(head: Path, features: Path, labels: Path, l2: float) -> tuple[float, float]:
    """In float64, per row. With the best bias for the matrix, strong convexity bounds the minimum."""
    weight, bias = (load_file(head)[name].astype(np.float64) for name in ("weight", "bias"))
    x, y = np.load(features, mmap_mode="r"), np.load(labels)
    parts = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(y), ROWS_AT_ONCE)]
    products, values = np.concatenate([x[part] @ weight.T for part in parts]), []
    for _ in range(3):
        logits = products + bias
        p = np.exp(logits - logits.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        values.append(l2 / 2 * (weight**2).sum() - np.log(p[range(len(y)), y]).sum())
        hessian = np.diag(p.sum(axis=0)) - p.T @ p
        p[range(len(y)), y] -= 1
        bias -= np.linalg.lstsq(hessian, p.sum(axis=0), rcond=1e-12)[0]
    gradient = l2 * weight + sum(p[part].T @ x[part] for part in parts)
    return values[0] / len(y), (values[-1] - (gradient**2).sum() / (2 * l2)) / len(y)


def race(bench: Bench, title: str, inputs: tuple[Path, Path], l2: float, solvers: dict[str, float]) -> Race:
    """`solvers` has, for each peer, the ratio past which it is stopped."""
    head, found = bench.out / "head.safetensors", []

    def check(summary: Summary) -> None:
        value, least = objective_and_bound(head, *inputs, l2)
        print(
            f"{title}: {summary['passes']} passes, {value / least - 1:.1e} above the bound", file=sys.stderr
        )
        assert value <= (1 + TOLERANCE) * least
        assert summary["passes"] <= MOST_PASSES or bench.scale.small
        found.append(value)

    def by_peer(solver: str, seconds: float) -> bool:
        # xent's objective is no lower than the minimum, so this goal is no harder than its own.
        goal = (1 + TOLERANCE) * found[0]
        return script(solver, *inputs, l2, goal, module="peers.fitting", seconds=seconds)

    def prepare() -> None:
        empty(bench.out)
        warm(*inputs)

    libraries = {solver: "torch" if solver == "torch" else "scikit-learn" for solver in solvers}
    peers = {
        f"{library} {'lbfgs' if solver == 'torch' else solver}": SlowPeer(
            partial(by_peer, solver), solvers[solver]
        )
        for solver, library in libraries.items()
        if library in bench.peers
    }
    ours = Contender(partial(xent, "fit", *inputs, "--l2", l2, "-o", head, python=bench.build.python), check)
    return Race(title, {XENT: ours}, tuple((name,) for name in peers), prepare, slow_peers=peers, most_runs=1)


@row("fit-states")
def states(bench: Bench) -> Race:
    inputs = bench.inputs(hidden_states.hidden, common_tokens)
    solvers = {"lbfgs": 12, "newton-cg": 4, "newton-cholesky": 4}
    return race(bench, "fit to distilgpt2's states, 20 classes", inputs, 100, solvers)


@row("fit-large")
def large(bench: Bench) -> Race:
    folder = correlated(bench.scale)
    inputs = folder / "x_0.npy", folder / "y_0.npy"
    return race(bench, "fit to 200,000 x 768, 100 classes", inputs, 1, {"lbfgs": 5.2, "torch": 5.2})


@row("fit-scale")
def ten_times(bench: Bench) -> Race:
    folder, tenth = correlated(bench.scale), "a tenth of the rows"
    title = f"{TIMED_PASSES} passes of a fit to 2,000,000 x 768 in {BUDGET_MIB} MiB"

    def run(part: str) -> tuple[Summary, float]:
        limits = "--memory", f"{BUDGET_MIB}MiB", "--max-passes", TIMED_PASSES
        inputs = folder / f"x_{part}.npy", folder / f"y_{part}.npy"
        return xent_with_peak("fit", *inputs, *limits, "-o", bench.out / "head.zarr", "--overwrite")

    def check(result: tuple[Summary, float]) -> None:
        (summary, peak), (small, small_peak) = result, run("0")
        print(f"{title}: a peak of {peak:.0f} MiB, and {small_peak:.0f} for {tenth}", file=sys.stderr)
        assert (summary["rows"], summary["passes"]) == (COPIES * small["rows"], TIMED_PASSES)
        assert peak <= BUDGET_MIB + MEMORY_ALLOWANCE_MIB
        assert peak <= 1.15 * small_peak or bench.scale.small

    contenders = {XENT: Contender(partial(run, "*"), check), tenth: Contender(partial(run, "0"), None)}
    return Race(title, contenders, ((tenth,),), partial(warm, folder / "x_0.npy"), most_runs=1)
