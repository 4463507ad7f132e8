"""Whole steps of `NewtonCG.classic()` against the published algorithm, in dense NumPy."""

import keras
import numpy as np
import pytest
import scipy.special

import keras_cg
from keras_cg.curvature.products import Products
from objective_cases import create_sequential, draw_normal
from objective_oracle import flatten_arrays, use_dtypes

X, Y = draw_normal(14, 2), np.eye(3)[np.arange(14) % 3]
L2 = 1e-3
LOSSES = {
    "squared": lambda: "mse",
    "entropy": lambda: keras.losses.CategoricalCrossentropy(from_logits=True),
}


def compute_outputs(theta):
    w1, b1, w2, b2 = np.split(theta, [6, 9, 18])
    return np.tanh(X @ w1.reshape(2, 3) + b1) @ w2.reshape(3, 3) + b2


def compute_loss_terms(kind, z):
    """For each example: the loss, its gradient in z, and B."""
    if kind == "squared":
        return ((z - Y) ** 2).mean(1), 2 / 3 * (z - Y), np.tile(2 / 3 * np.eye(3), (len(z), 1, 1))
    p = scipy.special.softmax(z, axis=1)
    return -np.log((p * Y).sum(1)), p - Y, p[:, :, None] * (np.eye(3) - p[:, None, :])


def take_reference_step(kind, theta, damping, rows):
    def compute_objective(theta):
        return compute_loss_terms(kind, compute_outputs(theta))[0].mean() + L2 * theta @ theta

    eye = np.eye(len(theta))
    j = np.stack([compute_outputs(theta + 1e-30j * unit).imag / 1e-30 for unit in eye], axis=-1)
    _, output_gradients, b = compute_loss_terms(kind, compute_outputs(theta))
    g = np.einsum("nk,nkp->p", output_gradients, j) / len(X) + 2 * L2 * theta
    matrix = np.mean(j[rows].transpose(0, 2, 1) @ b[rows] @ j[rows], axis=0) + 2 * L2 * eye

    d, r, p, iterations = np.zeros_like(g), -g, -g, 0
    while np.linalg.norm(r) > 0.1 * np.linalg.norm(g) and iterations < 250:
        ap = matrix @ p + damping * p
        cg_step_size = r @ r / (p @ ap)
        d, next_r = d + cg_step_size * p, r - cg_step_size * ap
        p, r, iterations = next_r + next_r @ next_r / (r @ r) * p, next_r, iterations + 1

    sizes = (0.5**k for k in range(30))
    alpha = next(
        a
        for a in sizes
        if compute_objective(theta + a * d) <= compute_objective(theta) + 1e-4 * a * g @ d
    )
    ratio = (compute_objective(theta + alpha * d) - compute_objective(theta)) / (
        alpha * g @ d + alpha**2 * d @ matrix @ d / 2
    )
    logs = {
        "loss": compute_objective(theta + alpha * d),
        "gradient_norm": np.linalg.norm(g),
        "step_size": alpha,
        "damping": damping,
        "cg_iterations": iterations,
        "reduction_ratio": ratio,
    }
    return (
        theta + alpha * d,
        damping * (2 / 3 if ratio > 0.75 else 1.5 if ratio < 0.25 else 1),
        logs,
    )


@pytest.mark.parametrize("samples", ["all", 4])
@pytest.mark.parametrize("kind", LOSSES)
def test_steps_match_the_reference(kind, samples, monkeypatch):
    sampled_rows, curvature = [], Products.at

    def record_rows(products, point):
        sampled_rows.append(point.parts[0].subset.rows)
        return curvature(products, point)

    monkeypatch.setattr(Products, "at", record_rows)
    penalties = dict.fromkeys(["kernel_regularizer", "bias_regularizer"], keras.regularizers.L2(L2))
    with use_dtypes("float64"):
        network = create_sequential(
            (2,), keras.layers.Dense(3, "tanh", **penalties), keras.layers.Dense(3, **penalties)
        )
    theta, damping = flatten_arrays(network.trainable_variables), 1.0
    model = keras_cg.wrap(network)
    model.compile(optimizer=keras_cg.NewtonCG.classic(samples), loss=LOSSES[kind]())

    history = model.fit(X, Y, batch_size=5, epochs=14, verbose=0).history

    assert [len(set(rows)) for rows in sampled_rows] == [
        len(X) if samples == "all" else samples
    ] * 14
    for step, rows in enumerate(sampled_rows):
        theta, damping, logs = take_reference_step(kind, theta, damping, rows)
        assert {name: history[name][step] for name in logs} == pytest.approx(
            logs, rel=1e-5, abs=1e-5
        )
    np.testing.assert_allclose(flatten_arrays(network.trainable_variables), theta, atol=1e-6)
    if samples != "all":
        assert len({frozenset(rows) for rows in sampled_rows}) > 1
        assert min(history["step_size"]) < 1  # The comparison covered backtracking.
