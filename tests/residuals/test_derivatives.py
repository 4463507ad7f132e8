"""`derivatives`, in Taylor mode and nested, against Cauchy's integral formula in NumPy."""

import collections
import itertools
import math

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_cg import Residuals, Term, derivatives
from keras_cg.backend import backend
from keras_cg.backend.layers import Scope
from keras_cg.network import jets
from keras_cg.objective.point import Point
from model_cases import X, Y, compile_model, create_dense

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.uniform(-1, 1, (5, 2))
KERNELS = [RANDOM.normal(size=shape) / 2 for shape in ((2, 3), (6, 3), (6, 3), (3, 2))]
UP_TO_SECOND = [(1, 0), (), (1,), (0, 0)]


def apply_stack(xp, p, a, b, c, d):
    return xp.sin(xp.matmul(xp.tanh(xp.matmul(p, a) + 0.3), d))


def apply_gated(xp, p, a, b, c, d):
    """Fourier features, a gate, a skip connection and a boundary factor."""
    angles = xp.matmul(p, a)
    features = xp.concatenate([xp.sin(angles), xp.cos(angles)], axis=1)
    z, gate = xp.matmul(features, b), xp.tanh(xp.matmul(features, c))
    silu = z / (1 + np.exp(-z)) if xp is np else ops.silu(z)
    return (1 - p[:, :1] ** 2) * xp.matmul(gate * silu + (1 - gate) * angles, d)


def apply_operator(xp, p, a, b, c, d):
    """A branch and a trunk on separate columns, a quotient, and a product over an axis."""
    branch, trunk = xp.exp(p[:, :1] * a[0]), xp.tanh(p[:, 1:] * a[1] + 1)
    quotient = xp.einsum("ni,ni->n", branch, trunk) / (3 + xp.sum(trunk, axis=1) ** 2)
    return xp.stack([quotient, xp.prod(branch + 2, axis=1)], axis=1)


def apply_loop(xp, p, a, b, c, d):
    def update(_, state):
        return xp.sin(state) * p

    return update(1, update(0, p)) if xp is np else ops.fori_loop(0, 2, update, p)


def integrate_cauchy(function, order, radius=0.2, node_count=24):
    counts = np.array([collections.Counter(order)[column] for column in range(2)])
    circle = radius * np.exp(2j * np.pi * np.arange(node_count) / node_count)
    shifts = np.array(list(itertools.product(circle, circle)))
    values = [function(np, POINTS + z, *KERNELS) / np.prod(z**counts) for z in shifts]
    return np.mean(values, axis=0).real * math.prod(map(math.factorial, counts))


def run_on_points(compute, mode="graph"):
    """Return `compute(points, *kernels)`."""
    tensors = [ops.convert_to_tensor(array, "float64") for array in (POINTS, *KERNELS)]
    return backend.Compiled(compute, mode)(*tensors)


@pytest.mark.parametrize(
    ("function", "mode", "orders"),
    [
        (apply_gated, "eager", UP_TO_SECOND),
        (apply_gated, "graph", [*UP_TO_SECOND, (0, 0, 1)]),
        (apply_operator, "graph", UP_TO_SECOND),
        (apply_loop, "graph", [(0,)]),
        (apply_stack, "graph", [(0, 0, 0, 0), (0, 1, 0, 1), (1, 1, 0), (0,)]),
    ],
)
def test_values_match_cauchys_formula(function, mode, orders):
    results = run_on_points(
        lambda p, *kernels: derivatives(lambda p: function(ops, p, *kernels), p, orders), mode
    )
    for order, tensor in zip(orders, results, strict=True):
        np.testing.assert_allclose(tensor, integrate_cauchy(function, order), atol=1e-8)


def test_a_gated_network_is_traced_once_without_nested_differentiation(monkeypatch):
    monkeypatch.setattr(jets, "compute_nested_jet", None)
    calls = []

    def compute(points, *kernels):
        def function(p):
            calls.append(p)
            return apply_gated(ops, p, *kernels)

        return derivatives(function, points, [(0, 0), (1, 1)])

    run_on_points(compute)
    assert len(calls) == 1


def test_the_third_derivative_of_tanh_at_zero():
    (result,) = derivatives(ops.tanh, ops.zeros((1, 1), "float64"), [(0, 0, 0)])
    np.testing.assert_allclose(result, -2)


def test_a_function_may_take_derivatives_itself():
    def compute(points, *kernels):
        def differentiate(p):
            return derivatives(lambda p: apply_stack(ops, p, *kernels), p, [(0,)])[0]

        return derivatives(differentiate, points, [(1,)])[0]

    expected = integrate_cauchy(apply_stack, (0, 1))
    np.testing.assert_allclose(run_on_points(compute), expected, atol=1e-9)


def test_a_wrapped_model_does_not_cache_frozen_layers_that_it_differentiates():
    class Slope(keras.Model):
        def __init__(self):
            super().__init__()
            frozen = [create_dense(units, "tanh", trainable=False) for units in (9, 8, 7, 2)]
            self.stack = keras.Sequential([keras.Input((3,)), *frozen, create_dense(1)])

        def call(self, x):
            return derivatives(self.stack, x, [(0,)])[0]

    model = compile_model("direct", Slope())
    objective = model.get_objective(model.create_source(X, 0 * Y).read_epoch())
    step = np.array([1e-2, 0, 0], "float32")
    slope = np.asarray(model.network.stack(X + step) - model.network.stack(X - step)) / 2e-2
    assert Point.at(objective).value == pytest.approx(np.mean(slope**2), rel=0.01)


def test_a_custom_gradient_is_respected():
    @ops.custom_gradient
    def round_straight_through(x):
        return ops.round(x), lambda *args, upstream=None: args[-1] if upstream is None else upstream

    def compute(points, *_):
        return derivatives(lambda p: round_straight_through(p) * p, points, [(0,)])[0]

    expected = (POINTS + POINTS.round()) * [1, 0]
    np.testing.assert_allclose(run_on_points(compute), expected)


def test_a_random_layer_may_be_called_again_after_a_derivative():
    dropout = layers.Dropout(0.5, dtype="float64")
    state = dropout.seed_generator.state

    def compute(points, *_):
        with Scope([(state, ops.zeros(2, state.dtype))]):
            value, slope = derivatives(lambda p: dropout(p, training=True), points, [(), (0,)])
            return value, slope, dropout(points, training=True)

    value, slope, _ = run_on_points(compute)
    np.testing.assert_allclose(slope, np.asarray(value) / POINTS * [1, 0])


@pytest.mark.parametrize(
    ("activation", "name", "mode"),
    [
        ("relu", "relu", "eager"),
        (layers.ReLU(), "relu", "graph"),
        (layers.PReLU(), "relu", "graph"),
        ("leaky_relu", "leaky_relu", "graph"),
        (lambda z: ops.maximum(z, 0), "max(imum)?", "graph"),
    ],
    ids=["relu", "ReLU", "PReLU", "leaky_relu", "maximum"],
)
def test_a_second_derivative_of_a_rectifier_is_an_error(activation, name, mode):
    is_layer = isinstance(activation, layers.Layer)
    hidden = [layers.Dense(3), activation] if is_layer else [layers.Dense(3, activation)]
    network = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
    run_on_points(lambda p, *_: derivatives(network, p, [(0,), (1,)]), mode)
    with pytest.raises(ValueError, match=f"activation '{name}'"):
        run_on_points(lambda p, *_: derivatives(network, p, [(0, 1)]), mode)


def test_a_term_on_a_relu_network_names_itself_and_the_activation():
    network = keras.Sequential([keras.Input((2,)), layers.Dense(3, "relu"), layers.Dense(1)])
    term = Term(lambda u, p: derivatives(u, p, [(0, 0)])[0] - 1, POINTS)
    with pytest.raises(ValueError, match=r"term 'poisson'.*activation 'relu'"):
        Residuals(network, poisson=term)


def test_a_rectifier_is_allowed_in_a_power_or_on_other_columns():
    def function(p):
        branch = ops.relu(ops.tile((p / 2 - 0.1)[:, 1:], (1, 2)) * ops.ones_like(p))
        return ops.relu(p) ** 3 + branch * p**2

    result = run_on_points(lambda p, *_: derivatives(function, p, [(0, 0)])[0])
    expected = 6 * np.maximum(POINTS[:, 0], 0) + 2 * np.maximum(POINTS[:, 1] / 2 - 0.1, 0)
    np.testing.assert_allclose(result[:, 0], expected)
    with pytest.raises(ValueError, match="activation 'relu'"):
        run_on_points(lambda p, *_: derivatives(function, p, [(1, 1)])[0])


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([(2,)], "0 to 1"),
        ([(-1,)], "0 to 1"),
        ([(0.5,)], "0 to 1"),
        ((0, 0), "tuples"),
        ([], "tuples"),
    ],
)
def test_invalid_orders_are_rejected(orders, message):
    with pytest.raises(ValueError, match=message):
        derivatives(ops.sin, POINTS, orders)
