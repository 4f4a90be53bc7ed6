"""Problems to fit, and their minima by scikit-learn."""

import numpy as np
import oracle
from sklearn.linear_model import LogisticRegression


def problem(rows=300, width=8, classes=4, seed=0):
    """Correlated features that are not centred, and labels that a linear head has drawn from them."""
    random = np.random.default_rng(seed)
    causes = random.normal(size=(rows, width))
    labels = (causes @ random.normal(size=(width, classes)) + random.gumbel(size=(rows, classes))).argmax(
        axis=1
    )
    return (causes @ random.normal(size=(width, width)) + 3).astype(np.float32), labels


def sklearn_head(features, labels, l2=1.0, weights=None, **options):
    """Newton's method, run far past the tolerance of a fit."""
    # For two classes it has one vector, the difference of ours, whose square is twice the sum of theirs.
    is_binary = len(np.unique(labels)) == 2
    model = LogisticRegression(
        C=(1 + is_binary) / l2, solver="newton-cholesky", tol=1e-11, max_iter=500, **options
    )
    model.fit(features.astype(np.float64), labels, sample_weight=weights)
    halves = np.array([-0.5, 0.5]) if is_binary else np.ones(len(model.coef_))
    return {"weight": model.coef_ * halves[:, None], "bias": model.intercept_ * halves}


def sklearn_head_of_targets(features, targets, l2=1.0):
    """A row with a weight for each class is a weighted row for each class."""
    rows, classes = np.nonzero(targets)
    return sklearn_head(features[rows], classes, l2, targets[rows, classes])


def objective(head, features, labels, l2=1.0, **options):
    """With the sum of the weights. The options are those of `oracle.loss`."""
    weight = head["weight"].astype(np.float64)
    loss = oracle.loss(features.astype(np.float64) @ weight.T + head["bias"], labels, **options)
    return float(loss.loss_sum + l2 / 2 * (weight**2).sum()), float(loss.weight_sum)


def assert_at_minimum(head, best, *arguments, **options):
    (found, _), (least, _) = (objective(each, *arguments, **options) for each in (head, best))
    assert least * (1 - 1e-7) <= found <= least * (1 + 1e-4)
