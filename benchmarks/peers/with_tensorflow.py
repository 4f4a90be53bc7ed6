"""TensorFlow's own ops, in float32. Its cross-entropy op always computes the gradient too."""

import numpy as np
import tensorflow as tf

BLOCK_VALUES = 1 << 20

# Blocks are already spread over the cores.
tf.config.threading.set_intra_op_parallelism_threads(1)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=widened(logits), labels=labels)


def widened(logits: np.ndarray) -> tf.Tensor:
    return tf.cast(tf.constant(logits), tf.float32)


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return loss_backprop(logits, labels)[0]


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    losses, gradient = cross_entropy(logits, labels)
    return float(np.sum(losses)), np.asarray(memoryview(gradient))


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(memoryview(tf.cast(tf.nn.softmax(widened(logits), axis), logits.dtype)))


def softmax_bytes(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(memoryview(tf.cast(tf.math.rint(255 * tf.nn.softmax(widened(logits), axis)), tf.uint8)))
