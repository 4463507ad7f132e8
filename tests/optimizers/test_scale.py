"""Progress does not depend on units or on the start, and each stop reason is accurate."""

import keras
import numpy as np
import pytest
import scipy.optimize
from keras import ops

from model_cases import (
    X,
    Y,
    compile_model,
    create_dense,
    create_linear_model,
    fit,
    get_flat_weights,
)
from solver_cases import Formula, create_one_layer_model, get_regression_model, has_converged, refit


def compute_minimum_loss(x, y):
    x, y = (np.float64(a) - np.float64(a).mean(axis=0) for a in (x, y))
    x /= x.std(axis=0)
    return np.mean((x @ np.linalg.lstsq(x, y)[0] - y) ** 2)


def create_hidden_layer_network(activation):
    return keras.Sequential([keras.Input((4,)), create_dense(4, activation), create_dense(1)])


def create_table(rng, row_count=60):
    x = rng.normal(size=(row_count, 4))
    return x, x @ rng.normal(size=(4, 1)) + 0.1 * rng.normal(size=(row_count, 1))


@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        *((method, "float32") for method in ("direct", "cg", "classic", "lbfgs", "wolfe")),
        *((method, "float64") for method in ("direct", "bfgs")),
    ],
)
@pytest.mark.slow
def test_converged_is_reported_only_at_the_minimum_in_any_units(method, dtype):
    model = get_regression_model(method, dtype)
    digits, is_minimum = {"float32": 3.5, "float64": 8}[dtype], []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, y = create_table(rng)
        shifts = 10 ** rng.uniform(0, digits, 4) * (rng.random(4) < 0.4)
        x = ((x + shifts) * 10 ** rng.uniform(-7, 7, 4)).astype(dtype)
        y = ((y + 10 ** rng.uniform(0, digits - 1)) * 10 ** rng.uniform(-6, 6)).astype(dtype)
        start = [10 ** rng.uniform(-12, 3) * rng.normal(size=s) for s in ((4, 1), 1)]
        is_minimum.append(refit(model, x, y, start, epochs=120) < 1.01 * compute_minimum_loss(x, y))
        assert is_minimum[-1] or not has_converged(model), seed
    assert sum(is_minimum) >= (5 if method in ("direct", "cg") else 3)


@pytest.mark.parametrize(
    ("method", "factor", "shift"), [("lbfgs", 1e4, 0), ("lbfgs", 1, 2000), ("cg", 1e8, 0)]
)
def test_one_column_in_other_units(method, factor, shift):
    x, y = create_table(np.random.default_rng(0))
    x[:, 1] = x[:, 1] * factor + shift
    model = get_regression_model(method, "float32")
    loss = refit(model, x, y, [np.full((4, 1), 0.5), [0]])
    assert loss == pytest.approx(compute_minimum_loss(x, y), rel=2e-3)
    assert has_converged(model)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_targets_far_larger_than_the_weights(dropout):
    x, y = create_table(np.random.default_rng(0), 200)
    stack = [
        create_dense(32, "relu"),
        keras.layers.Dropout(dropout),
        create_dense(16, "relu"),
        create_dense(1),
    ]
    model = compile_model("cg", keras.Sequential([keras.Input((4,)), *stack]))
    y = 2e5 + 3e4 * y
    assert fit(model, x, y, epochs=15)["loss"][-1] < 0.3 * y.var()


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_network_on_timestamps_fits(activation):
    x, y = create_table(np.random.default_rng(0))
    x[:, 3] = 1.7e9 + 1e7 * x[:, 3]
    model = compile_model("lbfgs", create_hidden_layer_network(activation))
    assert refit(model, x, y, epochs=150) < 2 * compute_minimum_loss(x, y)


def test_layer_saturated_by_unscaled_inputs_gets_the_advice_to_scale_them():
    x, y = create_table(np.random.default_rng(0))
    x[:, 3] = 1.7e9 + 1e7 * x[:, 3]
    model = compile_model("classic", create_hidden_layer_network("tanh"))
    assert refit(model, x, y) > 0.9 * y.var()
    assert model.stop_reason.startswith(f"stalled: the loss is flat in '{model.weights[0].path}'")
    assert "scale the inputs" in model.stop_reason


def test_dead_layer_is_named_in_the_stop_reason():
    x, y = create_table(np.random.default_rng(0))
    model = compile_model("lbfgs", create_hidden_layer_network("relu"))
    kernel, bias, *others = model.get_weights()
    assert refit(model, x, y, [kernel, bias - 100, *others]) == pytest.approx(y.var(), rel=1e-4)
    assert model.stop_reason.startswith(f"stalled: the loss is flat in '{model.weights[0].path}'")
    assert "scale the inputs" not in model.stop_reason


def test_precision_limit_is_reported():
    x, y = create_table(np.random.default_rng(0))
    x[:, 1] += 3e5  # Its weight and the bias then cancel to all but two of float32's digits.
    model = get_regression_model("direct", "float32")
    assert refit(model, x, y, [np.zeros((4, 1)), [0]]) < 2 * compute_minimum_loss(x, y)
    assert "float64 would go further" in model.stop_reason


def test_poisson_regression_on_raw_features_from_random_starts():
    rng = np.random.default_rng(0)
    z = np.c_[rng.normal(size=(100, 3)), np.ones(100)]
    y = rng.poisson(np.exp(z @ [0.3, -0.2, 0.1, 1])).astype(float)
    expected = scipy.optimize.minimize(
        lambda w: np.mean(np.exp(z @ w) - y * (z @ w)), np.zeros(4)
    ).fun
    model = compile_model("direct", create_one_layer_model(3, activation="exponential"), "poisson")
    for _ in range(4):
        start = [rng.uniform(-1.2, 1.2, (3, 1)), [0]]
        assert refit(model, 100 + 10 * z[:, :3], y, start) == pytest.approx(expected, abs=1e-6)
        assert has_converged(model)


def test_peak_amplitude_far_below_its_start():
    def compute_peak(b, t, exp=ops.exp):
        return b[0] * exp(-(((t - b[1]) / b[2]) ** 2) / 2)

    t, truth = np.linspace(6, 7, 60)[:, None], [1.2e-12, 6.4, 0.11]
    model = compile_model("direct", Formula(compute_peak, 3))
    refit(model, t, compute_peak(truth, t, np.exp), [[1, 6.5, 0.2]])
    np.testing.assert_allclose(get_flat_weights(model), truth, rtol=1e-9)
    assert has_converged(model)


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_infinite_curvature_beside_a_finite_gradient(method):
    def compute_power(r):
        return ops.abs(r) ** 1.5

    x, y = np.vstack([0 * X[:1], X]), np.vstack([[0], Y])
    network = create_linear_model(bias_regularizer=lambda b: ops.sum(compute_power(b)) / 10)
    model = compile_model(method, network, lambda y, p: compute_power(y - p))
    expected = scipy.optimize.minimize(
        lambda w: np.mean(abs(x @ w[:3] + w[3] - y[:, 0]) ** 1.5) + abs(w[3]) ** 1.5 / 10,
        np.ones(4),
    )
    assert refit(model, x, y) == pytest.approx(expected.fun, rel=1e-5)
    assert model.history.history["damping"][0] > 0
    assert model.history.history["reduction_ratio"][0] > 0  # The solver's own step.


def test_inconsistent_gradient_is_reported():
    def compute_causal_loss(y, p):
        return (y - p) ** 2 * ops.stop_gradient(ops.exp(-5 * (y - p) ** 2))

    model = compile_model("direct", create_linear_model(), compute_causal_loss)
    refit(model, X, X @ [[1], [2], [3]] + Y)
    assert "stop_gradient" in model.stop_reason


def test_collinear_columns_converge_with_bounded_weights():
    model = get_regression_model("lbfgs", "float32")
    for seed in range(8):
        x, y = create_table(np.random.default_rng(seed))
        x = x[:, [0, 0, 1, 1]]
        assert refit(model, x, y, [np.ones((4, 1)), [0]]) == pytest.approx(
            compute_minimum_loss(x, y), 1e-5
        )
        assert has_converged(model)
        assert np.abs(get_flat_weights(model)).max() < 10


def test_escapes_the_saddle_at_zero_weights():
    model = compile_model("lbfgs")
    zeros = [0 * part for part in model.get_weights()]
    assert refit(model, X, X[:, :1], zeros, epochs=60) < 0.1 * X[:, 0].var()


def test_zero_loss_is_converged():
    network = create_one_layer_model(3, "float32", 2, activation="softmax")
    model = compile_model("lbfgs", network, "sparse_categorical_crossentropy")
    assert refit(model, X, (X[:, 0] > 0).astype(int)) == 0
    assert has_converged(model)


def test_nan_reports_its_example_and_layer():
    root = keras.layers.Lambda(lambda x: ops.sqrt(x + 10), name="root")
    model, x = (
        compile_model("lbfgs", keras.Sequential([keras.Input((3,)), root, create_dense(1)])),
        X.copy(),
    )
    x[21, 1] = -11
    fit(model, x, Y)
    assert model.stop_reason.startswith("non-finite: the loss")
    assert model.stop_reason.endswith("for example 21, first in the output of layer 'root'")
