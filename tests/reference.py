"""The loop that ours must equal: eager, each batch whole, written from the formula with nothing of tapetrain's."""

import keras
import numpy as np
import tensorflow as tf

OPTIMIZERS = {
    "sgd": keras.optimizers.SGD,
    "adam": keras.optimizers.Adam,
    "adamw": keras.optimizers.AdamW,
    "rmsprop": keras.optimizers.RMSprop,
}


def built(function, seed=0):
    keras.utils.set_random_seed(seed)
    return function()


def batches(count, batch_size, epochs=1):
    return [np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size)] * epochs


def train(model, optimizer, all_batches, losses_of):
    """`losses_of(rows)` gives one weighted loss per example. Returns each step's loss."""
    seen = []
    for rows in all_batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses_of(rows)) + sum(model.losses)
        gradients = [tf.convert_to_tensor(it) for it in tape.gradient(loss, model.trainable_variables)]
        optimizer.apply(gradients, model.trainable_variables)
        seen.append(float(loss))
    return seen


def cross_entropy(labels, probabilities):
    """Of a softmax, or of a sigmoid where there is one column."""
    if probabilities.shape[-1] == 1:
        probabilities = tf.concat([1 - probabilities, probabilities], -1)
    return -tf.math.log(tf.reduce_sum(tf.one_hot(labels, probabilities.shape[-1]) * probabilities, -1))
