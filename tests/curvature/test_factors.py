"""The preconditioner's statistics and the direct solver's rows, against dense oracles."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_cg import limits
from keras_cg.curvature.factors import Factors
from keras_cg.curvature.jacobian import JacobianRows
from keras_cg.curvature.jacobian_passes import JacobianPasses
from keras_cg.objective.point import Point
from keras_cg.optimizers.newton.preconditioner import KroneckerFactored
from keras_cg.optimizers.state import State
from objective_cases import Case, build_case, create_sequential, draw_normal
from objective_checks import get_expected_product, get_oracle
from objective_oracle import (
    compute_finite_differences,
    compute_relative_error,
    flatten_arrays,
    use_dtypes,
)


def estimate(case):
    point = case.create_point().parts[0]
    return Factors(point.term.network, point.term.traits, point.term.mode).estimate(point)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.Dense(1), (2, 3)),
        (lambda: layers.Conv1D(1, 2, padding="causal", dilation_rate=2), (5, 2)),
        (lambda: layers.Conv2D(1, 2, 2, "same", use_bias=False), (3, 3, 2)),
        (lambda: layers.Conv3D(1, 2), (3, 2, 2, 1)),
    ],
    ids=["dense", "causal", "strided", "volume"],
)
def test_factors_are_exact_for_one_linear_layer_under_squared_error(make, shape):
    with use_dtypes("float64"):
        layer, x = make(), draw_normal(6, *shape)
        case = Case(create_sequential(shape, layer), x, np.zeros(layer(x).shape))
    case.compile()
    _, (a, s) = estimate(case)

    def compute_outputs(theta):
        layer.kernel.assign(theta[: np.prod(layer.kernel.shape)].reshape(layer.kernel.shape))
        if layer.use_bias:
            layer.bias.assign(theta[-1:])
        return flatten_arrays([layer(x)])

    j = compute_finite_differences(compute_outputs, flatten_arrays(layer.weights), 1.0)
    assert compute_relative_error(np.kron(a[0], s[0]), 2 * j.T @ j / len(j)) < 1e-6


def test_factors_of_each_layer_for_one_logit():
    case = build_case("sigmoid")
    w1, b1, w2, b2 = case.model.get_weights()
    hidden = np.tanh(case.x @ w1 + b1)
    p = 1 / (1 + np.exp(-hidden @ w2 - b2))
    root, ones = np.sqrt(p * (1 - p)), np.ones_like(p)
    rows = [np.c_[case.x, ones], root * w2.T * (1 - hidden**2), np.c_[hidden, ones], root]
    for found, expected in zip(estimate(case)[1], rows, strict=True):
        assert compute_relative_error(found[0], expected.T @ expected / len(p)) < 1e-6


def test_the_diagonal_has_the_right_mean():
    objective = build_case("dense").create_point().objective
    factors = Factors(objective.terms[0].network, objective.terms[0].traits, objective.mode)
    points = (Point.at(objective, seed=seed).parts[0] for seed in range(300))
    found = np.mean([factors.estimate(point)[0] for point in points], axis=0)
    j = get_oracle("dense").jacobian
    assert compute_relative_error(found, 2 * np.mean(j**2, axis=0)) < 0.2


def inverse_of(case, damping):
    """The assembled preconditioner, as a matrix."""
    point = case.create_point()
    solve = KroneckerFactored(point.objective)(point, damping, State())
    return np.array([solve(unit) for unit in np.eye(point.weights.size)])


def test_the_preconditioner_is_the_inverse_for_one_linear_layer():
    with use_dtypes("float64"):
        x = draw_normal(6, 3)
        case = Case(create_sequential((3,), layers.Dense(1)), x, np.zeros((6, 1)))
    case.compile()
    j = np.c_[x, np.ones(6)]
    assert (
        compute_relative_error(
            inverse_of(case, 0.1), np.linalg.inv(2 * j.T @ j / 6 + 0.1 * np.eye(4))
        )
        < 1e-6
    )


@pytest.mark.parametrize("name", ["branching", "nested_shared_frozen"])
def test_the_preconditioner_has_the_curvatures_size_where_layers_have_no_factors(name):
    size, damping = len(get_oracle(name).theta), 1e-3
    matrix = np.array([get_oracle(name).gauss_newton(unit) for unit in np.eye(size)])
    inverse = inverse_of(build_case(name), damping)
    assert compute_relative_error(inverse, inverse.T) < 1e-6
    assert np.linalg.eigvalsh(inverse).min() > 0
    assert 0.25 < np.trace(inverse @ (matrix + damping * np.eye(size))) / size < 4


@pytest.mark.parametrize(
    ("name", "budget"),
    [("dictionaries", 2**20), ("reduction_mean_with_sample_weight", 0), ("pooling_2d", 2**20)],
)
def test_rows_give_the_matrix_and_the_gradient(name, budget, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", budget)
    point = build_case(name).create_point()
    objective = point.objective
    passes = [JacobianPasses(term) for term in objective.terms]
    rows = JacobianRows(passes, point)
    r = np.concatenate(list(rows.generate_panels()))
    v, expected = get_expected_product(name, "gauss_newton")
    assert compute_relative_error(r.T @ (r @ v), expected) < 2e-5
    assert compute_relative_error(r.T @ rows.residual, get_oracle(name).gradient) < 2e-5
    assert (
        compute_relative_error(rows.compute_change(point.apply_step(1e-7 * v)), 1e-7 * r @ v) < 1e-4
    )


def test_the_factors_are_unbiased_for_a_softmax_and_for_unequal_weights():
    x, weights = draw_normal(1, 3).repeat(4000, 0), [1.0, 9.0, 0.0]

    def compute_unequal_loss(y, z):
        return sum(w * (y - z)[:, i] ** 2 for i, w in enumerate(weights))

    with use_dtypes("float64"):
        inputs = keras.Input((3,))
        heads = layers.Dense(4, "softmax"), layers.Dense(3)
        model = keras.Model(inputs, [head(inputs) for head in heads])
    heads[0].bias.assign([2.0, 0, -1, -3])
    losses = ["sparse_categorical_crossentropy", compute_unequal_loss]
    case = Case(model, x, [np.zeros(4000), np.zeros((4000, 3))], losses, chunk=4000)
    case.compile()
    diagonal, softmax = sorted(estimate(case)[1][1::2], key=np.size)
    p = flatten_arrays([model(x[:1])[0]])
    expected = np.diag(p) - np.outer(p, p)
    assert np.abs((softmax[0] - expected) / np.sqrt(np.outer(p, p))).max() < 0.05
    np.testing.assert_allclose(np.diag(diagonal[0]), 2 * np.array(weights))


def test_a_layer_that_cannot_be_tapped_costs_only_its_own_factors():
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.inner, self.last = (layers.Dense(width) for width in (4, 4, 1))
            self.inner.build((None, 4))

        def call(self, x):
            h = self.first(x)
            return self.last(
                keras.ops.cond(keras.ops.sum(x * x) > 0, lambda: self.inner(2 * h), lambda: h)
            )

    case = Case(Gated(), draw_normal(6, 3), draw_normal(6, 1))
    case.compile()
    assert [factor.shape[-1] for factor in estimate(case)[1]] == [4, 4, 5, 1]
