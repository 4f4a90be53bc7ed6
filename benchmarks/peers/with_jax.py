"""JAX under jit. It takes aligned NumPy blocks without a copy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_VALUES = 1 << 20
COMPILES = True


@jax.jit
def summed_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    return (jax.nn.logsumexp(logits.astype(jnp.float32), axis=1) - picked).sum()


with_gradient = jax.jit(jax.value_and_grad(summed_loss))


@partial(jax.jit, static_argnums=1)
def probabilities(logits: jax.Array, axis: int) -> jax.Array:
    return jax.nn.softmax(logits.astype(jnp.float32), axis).astype(logits.dtype)


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(summed_loss(logits, labels))


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    total, gradient = with_gradient(logits, labels)
    return float(total), np.asarray(gradient)


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(probabilities(logits, axis))


@partial(jax.jit, static_argnums=1)
def probability_bytes(logits: jax.Array, axis: int) -> jax.Array:
    return jnp.rint(255 * jax.nn.softmax(logits.astype(jnp.float32), axis)).astype(jnp.uint8)


def softmax_bytes(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(probability_bytes(logits, axis))
