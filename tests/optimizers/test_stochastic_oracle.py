"""Whole steps of the stochastic method, with the constants as shipped, against dense NumPy."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest

import keras_cg
from block_oracle import DenseBlock, orthogonalize
from keras_cg.backend import device_profile
from keras_cg.data import batches
from keras_cg.optimizers.stochastic.tuning import TUNING

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(480, 2)) @ [[1, 1], [0, 0.5]]
Y = X @ RANDOM.normal(size=(2, 3)) + 0.3 * RANDOM.normal(size=(480, 3))
Y[150] += 30  # Its batch's gradient is clipped.
BATCH_SIZE, L2, WEIGHT_DECAY, LEARNING_RATE = 12, 0.01, 0.1, 0.8
BATCHES = list(np.arange(480).reshape(-1, BATCH_SIZE))


def get_weight(step, decay):
    return max(1 / step, 1 - decay)


class DenseMatrix:
    """W = diag(a) D diag(b), with the momentum in the original coordinates."""

    def __init__(self, weights, is_hidden):
        self.core, self.is_hidden, self.block = weights, is_hidden, DenseBlock(weights.shape)
        self.log_gains, self.gain_mean, self.gain_squares = np.zeros((3, sum(weights.shape)))
        self.momentum, self.average = 0, weights

    @property
    def gains(self):
        return np.outer(*np.split(np.exp(self.log_gains), [len(self.core)]))

    @property
    def weights(self):
        return self.core * self.gains

    def compute_descent(self, gradient, step):
        products = gradient * self.weights
        self.gain_gradient = np.append(products.sum(axis=1), products.sum(axis=0))
        g = self.gradient = gradient * self.gains
        inverse = np.linalg.inv(self.block.update_matrix(g, get_weight(step, TUNING.squares_decay)))
        self.momentum = TUNING.momentum * self.momentum + (1 - TUNING.momentum) * g
        nesterov = TUNING.momentum * self.momentum + (1 - TUNING.momentum) * g
        self.update = (inverse @ nesterov.ravel()).reshape(g.shape)
        self.norm = max(np.linalg.norm(self.core), TUNING.min_matrix_norm * np.sqrt(min(g.shape)))
        return self.norm / np.sqrt(g.size) * (g.ravel() @ inverse @ g.ravel())

    def apply_step(self, rate, step):
        update = orthogonalize(self.update) if self.is_hidden else self.update
        update *= (TUNING.update_rms / np.sqrt(np.mean(update**2))) ** TUNING.normalization_power
        self.core = self.core - rate * self.norm / np.sqrt(update.size) * (
            update + WEIGHT_DECAY * self.core
        )
        if self.is_hidden:
            self.core /= np.sqrt(max(1, np.linalg.norm(self.core) / self.norm))
        first, second = (get_weight(step, decay) for decay in TUNING.gain_decays)
        self.gain_mean += first * (self.gain_gradient - self.gain_mean)
        self.gain_squares += second * (self.gain_gradient**2 - self.gain_squares)
        root = np.sqrt(self.gain_squares)
        self.log_gains -= TUNING.gain_rate * rate * self.gain_mean / (root + 1e-3 * root.mean())

        period = 1 if step <= TUNING.max_round_steps else TUNING.factors_period
        if step % period == 0:
            self.block.update_factors(self.gradient, get_weight(step, TUNING.factors_decay**period))
        if step in (1, 2, 4, 8, 16, 32):
            self.block.update_bases()


def differentiate(first, second, rows):
    inputs = np.c_[X[rows], np.ones(len(rows))]
    hidden = np.tanh(inputs @ first)
    residual = hidden @ second - Y[rows]
    slope = 2 * residual / residual.size
    loss = np.mean(residual**2) + L2 * (np.sum(first**2) + np.sum(second**2))
    gradients = inputs.T @ (slope @ second.T * (1 - hidden**2)), hidden.T @ slope
    return loss, [g + 2 * L2 * w for g, w in zip(gradients, (first, second), strict=True)]


def run_oracle(first, second):
    """The weights that the model gets after one epoch, and the last rate."""
    matrices = DenseMatrix(first, is_hidden=True), DenseMatrix(second, is_hidden=False)
    mean_norm = mean_descent = spread = previous_loss = 0
    for step, rows in enumerate(BATCHES, start=1):
        loss, gradients = differentiate(*(matrix.weights for matrix in matrices), rows)
        norm, weight = np.linalg.norm(gradients), get_weight(step, TUNING.scalars_decay)
        clipped = min(norm, TUNING.max_gradient_ratio * mean_norm) if step > 1 else norm
        mean_norm += weight * (clipped - mean_norm)
        pairs = zip(matrices, gradients, strict=True)
        descent = sum(m.compute_descent(g * clipped / norm, step) for m, g in pairs)
        mean_descent += weight * (descent - mean_descent)
        if step > 1:
            deviation = abs(loss - previous_loss) * np.sqrt(np.pi * BATCH_SIZE) / 2
            spread += get_weight(step - 1, TUNING.squares_decay) * (deviation - spread)
        previous_loss, polyak = loss, spread / max(mean_descent, descent / 2)

        multiple = TUNING.max_polyak_multiple * min(1, step / TUNING.polyak_warmup_steps)
        rate = TUNING.rate * (polyak / TUNING.reference_polyak) ** TUNING.polyak_power
        rate = min(rate, TUNING.max_rate, multiple * polyak)
        rate = max(rate, TUNING.initial_rate / step) * LEARNING_RATE
        cooldown = max(0, 1 - (1 - step / len(BATCHES)) / TUNING.cooldown_fraction)
        rate *= min(1, step / TUNING.warmup_steps) / np.sqrt(1 + step / TUNING.decay_steps)
        rate *= 1 - (1 - TUNING.final_rate_fraction) * cooldown
        window = np.interp(cooldown, (0, 1), TUNING.average_windows)
        for matrix in matrices:
            matrix.apply_step(rate, step)
            change = matrix.weights - matrix.average
            matrix.average = matrix.average + window / (step + window - 1) * change
    mix = TUNING.final_average_weight
    return np.vstack([mix * m.average + (1 - mix) * m.weights for m in matrices]), rate


@pytest.mark.parametrize(
    "path", ["chunks", "replicas", pytest.param("scan", marks=pytest.mark.slow)]
)
def test_an_epoch_equals_the_oracle(path, strategy, monkeypatch):
    monkeypatch.setattr(batches, "shuffle_into_batches", lambda *_: BATCHES)
    if path == "scan":
        profile = dataclasses.replace(device_profile.PROFILES["cpu"], scans_steps=True)
        monkeypatch.setitem(device_profile.PROFILES, "cpu", profile)
    with strategy.scope() if path == "replicas" else contextlib.nullcontext():
        layers = [
            keras.layers.Dense(3, "tanh", dtype="float64"),
            keras.layers.Dense(3, use_bias=False, dtype="float64"),
        ]
        model = keras_cg.wrap(keras.Sequential([keras.Input((2,), dtype="float64"), *layers]))
        options = {"l2": L2, "weight_decay": WEIGHT_DECAY, "learning_rate": LEARNING_RATE}
        optimizer = keras_cg.NewtonCG(gradient_samples=BATCH_SIZE, **options)
        model.compile(optimizer, "mse", jit_compile=path == "scan")
        expected, rate = run_oracle(*np.split(np.vstack(model.get_weights()), 2))
        history = model.fit(X, Y, batch_size=None if path == "scan" else 5, verbose=0).history
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=1e-4)
    assert history["step_size"] == pytest.approx([rate], rel=1e-4)
