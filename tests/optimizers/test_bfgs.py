"""The self-scaled Broyden update against its formula, and `BFGS` on a model."""

import keras
import numpy as np
import pytest
import scipy.optimize

from keras_cg import BFGS, limits
from keras_cg.numerics import broyden
from model_cases import (
    X,
    Y,
    assert_same_weights,
    compile_model,
    create_linear_model,
    fit,
    get_flat_weights,
)


def compute_textbook_update(matrix, s, y):
    hy, ys = matrix @ y, y @ s
    b, h = s @ np.linalg.solve(matrix, s) / ys, y @ hy / ys
    a = b * h - 1
    q = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((q - 1) / a, min(1 / q, (1 - b) / b))
    sigma = 1 + a * theta
    e, shrink = abs(sigma) ** (1 / (1 - len(s))), min(1, 1 / b)
    tau = min(shrink * e, sigma) if theta <= 0 else shrink * min(e, 1 / theta)
    v = s / ys - hy / (y @ hy)
    inner = matrix - np.outer(hy, hy) / (y @ hy) + (1 - theta) / sigma * (y @ hy) * np.outer(v, v)
    return inner / tau + np.outer(s, s) / ys


@pytest.mark.parametrize("seed", range(20))
def test_the_update(seed):
    random = np.random.default_rng(seed)
    root, (s, y) = random.normal(size=(5, 8)), random.normal(size=(2, 5))
    matrix, y = root @ root.T * 10 ** random.uniform(-3, 1), y * np.sign(y @ s)
    upper = np.asfortranarray(np.triu(matrix))
    found = broyden.update_inverse_hessian(upper, s, y, s @ np.linalg.solve(matrix, s))
    np.testing.assert_array_equal(upper, np.triu(matrix))
    np.testing.assert_allclose(
        np.triu(found), np.triu(compute_textbook_update(matrix, s, y)), rtol=1e-7
    )
    np.testing.assert_allclose(broyden.compute_direction(y, found), -s, rtol=1e-5)
    assert np.linalg.eigvalsh(found, "U").min() > 0


def test_it_finds_the_minimum_and_resumes_exactly(tmp_path, monkeypatch):
    model = compile_model(BFGS(), create_linear_model(dtype="float64"), "log_cosh")
    fit(model, epochs=3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert fit(model, epochs=40)["loss"] == fit(loaded, epochs=40)["loss"]
    assert_same_weights(model, loaded, 0)
    assert model.stop_reason.startswith("converged")
    least = scipy.optimize.minimize(
        lambda w: np.log(np.cosh(X @ w[:3] + w[3] - Y[:, 0])).mean(), np.zeros(4), tol=1e-10
    )
    np.testing.assert_allclose(get_flat_weights(model), least.x, atol=1e-6)

    monkeypatch.setattr(limits, "CACHE_BYTES", 16 * 4**2 - 1)
    with pytest.raises(ValueError, match=r"4 weights.*LBFGS"):
        fit(model)
