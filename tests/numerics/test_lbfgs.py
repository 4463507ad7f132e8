import numpy as np
import pytest
from scipy.optimize import LbfgsInvHessProduct, minimize, rosen, rosen_der

from keras_cg.numerics import lbfgs
from keras_cg.numerics.wolfe import LBFGS_CURVATURE, strong_wolfe

N, MEMORY = 6, 4
EMPTY = np.zeros((MEMORY, N))


def create_history(count):
    """A gradient, `count` pairs from a convex quadratic, and the memory that they leave."""
    rng = np.random.default_rng(0)
    factor, steps = rng.normal(size=(N, N)), rng.normal(size=(count, N))
    changes = steps @ (factor @ factor.T + np.eye(N))
    memory = EMPTY, EMPTY
    for pair in zip(steps, changes, strict=True):
        memory = np.array(lbfgs.append_pair(*memory, *pair))
    return rng.normal(size=N), steps[-MEMORY:], changes[-MEMORY:], memory


@pytest.mark.parametrize("count", [1, 3, MEMORY, 7])
def test_direction_equals_dense_bfgs_and_scipy(count):
    g, steps, changes, memory = create_history(count)
    scale = steps[-1] @ changes[-1] / (changes[-1] @ changes[-1])
    h = scale * np.eye(N)
    for s, y in zip(steps, changes, strict=True):
        v = np.eye(N) - np.outer(y, s) / (s @ y)
        h = v.T @ h @ v + np.outer(s, s) / (s @ y)

    d = lbfgs.compute_direction(g, *memory)
    np.testing.assert_allclose(d, -h @ g, rtol=1e-11)
    # SciPy starts from the identity.
    np.testing.assert_allclose(d, -scale * (LbfgsInvHessProduct(steps / scale, changes) @ g))


def test_empty_memory_gives_steepest_descent_of_unit_length():
    g = np.array([3.0, 4, 0, 0, 0, 0])
    np.testing.assert_allclose(lbfgs.compute_direction(g, EMPTY, EMPTY), -g / 5, rtol=1e-15)
    np.testing.assert_array_equal(lbfgs.compute_direction(0 * g, EMPTY, EMPTY), 0)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_direction_ignores_the_scale_of_the_objective(scale):
    g, _, _, (steps, changes) = create_history(3)
    expected = lbfgs.compute_direction(g, steps, changes)
    np.testing.assert_allclose(lbfgs.compute_direction(scale * g, steps, scale * changes), expected)


@pytest.mark.parametrize("curvature", [-1.0, 0.0, np.nan])
def test_pair_without_positive_curvature_is_not_kept(curvature):
    g, _, _, memory = create_history(2)
    np.testing.assert_array_equal(lbfgs.append_pair(*memory, g, curvature * g), memory)


def test_arguments_are_left_unchanged():
    g, _, _, memory = create_history(3)
    for array in (g, *memory):
        array.flags.writeable = False
    assert g @ lbfgs.compute_direction(g, *lbfgs.append_pair(*memory, g, g)) < 0


@pytest.mark.parametrize("n", [2, 10])
def test_minimises_rosenbrock_in_about_as_many_evaluations_as_scipy(n):
    x = start = np.resize([-1.2, 1.0], n)
    memory, evaluations = (np.zeros((10, n)),) * 2, 1

    def evaluate(step):
        nonlocal evaluations
        evaluations += 1
        return rosen(x + step * d), rosen_der(x + step * d) @ d

    for _ in range(200):
        g = rosen_der(x)
        if np.abs(g).max() <= 1e-6:
            break
        d = lbfgs.compute_direction(g, *memory)
        s = d * strong_wolfe(evaluate, rosen(x), g @ d, 1.0, curvature=LBFGS_CURVATURE)
        x, memory = x + s, lbfgs.append_pair(*memory, s, rosen_der(x + s) - g)

    options = {"ftol": 0, "gtol": 1e-6}
    reference = minimize(rosen, start, jac=rosen_der, method="L-BFGS-B", options=options)
    np.testing.assert_allclose(x, reference.x, atol=1e-5)
    assert evaluations <= 1.2 * reference.nfev
