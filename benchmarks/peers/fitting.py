"""Fitting in memory: `python -m peers.fitting SOLVER FEATURES LABELS L2 GOAL`, from benchmarks/.

Each solver is given 2000 steps and no tolerance. It is stopped the moment that it has seen an objective of
GOAL, which it could not know by itself. It prints whether it got there.
"""

import json
import os
import sys

import numpy as np

STEPS = 2000


def end(reached: bool) -> None:
    print(json.dumps(reached), flush=True)
    os._exit(0)


def by_sklearn(solver: str, features: np.ndarray, labels: np.ndarray, l2: float, goal: float) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.linear_model._linear_loss import LinearModelLoss

    # There is no callback, but all these solvers evaluate the objective here.
    def watched(*arguments: object, **keywords: object) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(*arguments, **keywords)
        if value <= goal:
            end(True)
        return value, gradient

    evaluate, LinearModelLoss.loss_gradient = LinearModelLoss.loss_gradient, watched
    if solver == "newton-cg":
        # Its line search asks for the value alone.
        def watched_value(*arguments: object, **keywords: object) -> float:
            if (value := value_of(*arguments, **keywords)) <= goal:
                end(True)
            return value

        value_of, LinearModelLoss.loss = LinearModelLoss.loss, watched_value
    LogisticRegression(C=1 / l2, solver=solver, max_iter=STEPS, tol=0).fit(features, labels)


def by_torch(features: np.ndarray, labels: np.ndarray, l2: float, goal: float) -> None:
    import torch

    inputs, targets = torch.from_numpy(features), torch.from_numpy(labels)
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    for part in head.parameters():
        torch.nn.init.zeros_(part)
    optimiser = torch.optim.LBFGS(
        head.parameters(), max_iter=STEPS, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def evaluate() -> torch.Tensor:
        optimiser.zero_grad()
        penalty = l2 / 2 / len(labels) * head.weight.square().sum()
        value = torch.nn.functional.cross_entropy(head(inputs), targets) + penalty
        if value <= goal:
            end(True)
        value.backward()
        return value

    optimiser.step(evaluate)


if __name__ == "__main__":
    solver, *paths, l2, goal = sys.argv[1:]
    problem = (*map(np.load, paths), float(l2), float(goal))
    by_torch(*problem) if solver == "torch" else by_sklearn(solver, *problem)
    end(False)
