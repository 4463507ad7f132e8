"""`NewtonCG(l2=...)`: a number against ridge regression, and "auto" against the evidence."""

import dataclasses

import keras
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import keras_cg
from keras_cg.optimizers.newton import evidence
from model_cases import (
    X,
    Y,
    compile_model,
    create_dense,
    create_linear_model,
    fit,
    get_flat_weights,
)

DESIGN = np.c_[X, np.ones(len(X))].astype("float64")


def solve_ridge(l2):
    return np.linalg.solve(DESIGN.T @ DESIGN + len(X) * l2 * np.eye(4), DESIGN.T @ Y[:, 0])


def test_a_number_gives_ridge_regression_and_is_in_the_logged_loss():
    model = compile_model(keras_cg.NewtonCG(l2=0.3), create_linear_model())
    history = fit(model, epochs=30)
    np.testing.assert_allclose(get_flat_weights(model), solve_ridge(0.3), atol=1e-3)
    penalty = 0.3 * np.sum(get_flat_weights(model) ** 2)
    assert history["loss"][-1] == pytest.approx(model.evaluate(X, Y, verbose=0) + penalty, 1e-5)
    assert history["l2"][-1] == 0.3
    assert keras_cg.NewtonCG.from_config(model.optimizer.get_config()).l2 == 0.3


def test_auto_ends_at_the_greatest_evidence_of_a_linear_model_and_resumes_exactly(tmp_path):
    def log_evidence(logs):
        prior, noise = np.exp(logs)
        covariance = prior * DESIGN @ DESIGN.T + noise * np.eye(len(X))
        return scipy.stats.multivariate_normal(cov=covariance).logpdf(Y[:, 0])

    best = -scipy.optimize.minimize(lambda logs: -log_evidence(logs), [-2, -1]).fun
    model = compile_model(keras_cg.NewtonCG(l2="auto"), create_linear_model())
    fit(model, epochs=12)
    model.save(tmp_path / "model.keras")
    history = fit(model, epochs=60)
    assert model.stop_reason.startswith("converged")
    ratio = np.log(len(X) * history["l2"][-1])  # Of the noise's variance to the prior's.
    found = -scipy.optimize.minimize_scalar(lambda log: -log_evidence([log - ratio, log])).fun
    assert found == pytest.approx(best, abs=0.005)
    np.testing.assert_allclose(
        get_flat_weights(model), solve_ridge(model.optimizer.l2_used), atol=1e-3
    )
    resumed = fit(keras.saving.load_model(tmp_path / "model.keras"), epochs=4)
    assert resumed["l2"] == history["l2"][:4]


def test_auto_keeps_a_network_of_more_weights_than_examples_from_fitting_the_noise():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 6)).astype("float32")
    y = 0.7 * x[:, :1] + 0.7 * random.normal(size=(600, 1)).astype("float32")
    network = keras.Sequential(
        [keras.Input((6,)), create_dense(16, "tanh"), create_dense(15, "tanh"), create_dense(1)]
    )
    fit(compile_model(keras_cg.NewtonCG(l2="auto"), network), x[:100], y[:100], epochs=30)
    assert np.mean((np.asarray(network(x[100:])) - y[100:]) ** 2) < 1.2 * 0.7**2


@pytest.mark.parametrize("l2", [-1.0, np.nan, "best", None, True])
def test_a_wrong_l2_is_rejected(l2):
    with pytest.raises(ValueError, match="`l2` must be"):
        keras_cg.NewtonCG(l2=l2)


def test_weight_decay_on_all_the_data_points_to_l2():
    with pytest.raises(ValueError, match="`l2`"):
        keras_cg.NewtonCG(weight_decay=0.01, gradient_samples="all")


def test_auto_on_small_batches_and_kronecker_factors(monkeypatch):
    monkeypatch.setattr(evidence, "TUNING", dataclasses.replace(evidence.TUNING, operation_count=0))
    model = compile_model(keras_cg.NewtonCG(l2="auto", gradient_samples=8), create_linear_model())
    history = fit(model, epochs=12)
    assert history["l2"][0] < 0.01
    assert history["l2"][-1] == model.optimizer.l2_used
    # For one linear layer the factors are exact, and the greatest evidence is at 1.25.
    assert 0.4 < model.optimizer.l2_used < 2.5
    penalty = history["l2"][-1] * np.sum(get_flat_weights(model) ** 2)
    assert history["loss"][-1] == pytest.approx(model.evaluate(X, Y, verbose=0) + penalty, 1e-5)


def test_auto_refuses_a_loss_with_no_curvature():
    with pytest.raises(ValueError, match="needs a loss with nonzero curvature"):
        fit(compile_model(keras_cg.NewtonCG(l2="auto"), create_linear_model(), "mae"))
