"""Each divergence and its gradient against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from conformance.conftest import chunked, given  # noqa: F401

import xentcli

pytestmark = [
    pytest.mark.parametrize("name", ["kl", "reverse-kl", "js", "tv"]),
    pytest.mark.parametrize("backend", ["cpu", "numpy"]),
]
BETA = 0.3


def by_torch(name, p, q):
    """Of one row. A class that both sides mask is left out, since autograd makes NaN of 0 * log 0."""

    def kl(a, b):
        return (a[a > 0] * torch.log(a[a > 0] / b[a > 0])).sum()

    if name == "js":
        m = BETA * p + (1 - BETA) * q
        return BETA * kl(p, m) + (1 - BETA) * kl(q, m)
    return kl(p, q) if name == "kl" else kl(q, p) if name == "reverse-kl" else (p - q).abs().sum() / 2


def models():
    """Rows that are identical, close, far apart, masked on both sides or on one, and with tails near 0."""
    random = np.random.default_rng(0)
    teacher = 3 * random.standard_normal((9, 200))
    sizes = np.array([0, 1e-3, 0.1, 3, 0.5, 0.5, 0.5, 0.5, 0.5])[:, None]
    student = teacher + sizes * random.standard_normal(teacher.shape)
    teacher[4, ::3] = student[4, ::3] = teacher[5, 7] = student[6, 7] = -np.inf
    teacher[7:, 3:] -= 25
    student[7, 3:] -= 25
    return teacher, student


def assert_agrees(result, values, student):
    finite = torch.isfinite(values)
    values[finite].sum().backward()
    np.testing.assert_allclose(result.output, values.detach(), rtol=1e-7, atol=1e-14)
    np.testing.assert_allclose(result.backprop[finite], student.grad[finite], rtol=1e-7, atol=1e-13)


def options_of(backend, name):
    return {
        "backend": backend,
        "divergence": name,
        "beta": BETA if name == "js" else 0.5,
        "output": True,
        "backprop": True,
    }


def test_against_a_whole_reference(backend, given, name):  # noqa: F811
    teacher, student = models()
    result = xentcli.compare(
        given(teacher), student, temperature=1.5, softcap=40, **options_of(backend, name)
    )

    def softmax(x):
        return torch.where(x.isinf(), -torch.inf, 40 * torch.tanh(x / 40) / 1.5).softmax(0)

    student = torch.tensor(student, requires_grad=True)
    rows = zip(torch.tensor(teacher), student, strict=True)
    assert_agrees(result, torch.stack([by_torch(name, softmax(x), softmax(z)) for x, z in rows]), student)


def test_from_probabilities(backend, given, name):  # noqa: F811
    p, q = (torch.tensor(each).softmax(1) for each in models())
    result = xentcli.compare(
        given(p.numpy()), q.numpy(), from_probs=True, **options_of(backend, name) | {"backprop": None}
    )
    expected = [by_torch(name, *row) for row in zip(p, q, strict=True)]
    np.testing.assert_allclose(result.output, expected, rtol=1e-7, atol=1e-14)


def test_against_a_top_k(backend, given, name):  # noqa: F811
    teacher, student = (each[1:] for each in models())
    # Autograd's float64 must be able to tell the tail from 0.
    teacher[6:, 3:] += 12
    logs, classes = torch.tensor(teacher).log_softmax(1).topk(3)
    result = xentcli.compare(
        logs.numpy(), given(student), reference_indices=classes.numpy(), **options_of(backend, name)
    )
    student = torch.tensor(student, requires_grad=True)
    q = student.softmax(1)
    q = torch.hstack([q.gather(1, classes), q.scatter(1, classes, 0).sum(1, keepdim=True)])
    p = torch.hstack([logs.exp(), 1 - logs.exp().sum(1, keepdim=True)])
    assert_agrees(result, torch.stack([by_torch(name, *row) for row in zip(p, q, strict=True)]), student)
