import numpy as np
import pytest
import scipy.sparse.linalg
from numpy.testing import assert_allclose

from keras_cg.numerics.linear_cg import conjugate_gradient

SIZE, DAMPING = 8, 0.3
RANDOM = np.random.default_rng(0)
ROOT = RANDOM.normal(size=(SIZE, SIZE))
G = ROOT @ ROOT.T
A = G + DAMPING * np.eye(SIZE)
B, GUESS = RANDOM.normal(size=(2, SIZE))


def solve(iterations, matrix=G, b=B, damping=DAMPING, **options):
    return conjugate_gradient(matrix.dot, b, damping, max_iterations=iterations, **options)


def compute_decrease(x):
    return B @ x - x @ A @ x / 2


@pytest.mark.parametrize("inverse", [None, np.diag(1 / np.diag(A))], ids=["plain", "jacobi"])
@pytest.mark.parametrize("iterations", [1, 3, SIZE])
def test_iterates_are_scipys(iterations, inverse):
    found = solve(iterations, precondition=None if inverse is None else inverse.dot)
    expected, _ = scipy.sparse.linalg.cg(A, B, rtol=0, maxiter=iterations, M=inverse)
    assert_allclose(found.x, expected, rtol=1e-6)
    assert found.curvature == pytest.approx(found.x @ G @ found.x)
    assert found.iterations == iterations


def test_stops_at_the_first_iterate_within_the_tolerance():
    found = solve(100, tolerance=0.1)
    before = solve(found.iterations - 1)
    assert np.linalg.norm(B - A @ found.x) <= 0.1 * np.linalg.norm(B)
    assert np.linalg.norm(B - A @ before.x) > 0.1 * np.linalg.norm(B)


@pytest.mark.parametrize("overhead", [0, 20])
def test_stops_at_the_first_iteration_that_gains_little_for_its_cost(overhead):
    falls = np.array([compute_decrease(solve(k).x) for k in range(SIZE + 1)])
    small = np.diff(falls) <= 0.9 * falls[1:] / (np.arange(1, SIZE + 1) + overhead)
    assert solve(100, min_gain=0.9, overhead=overhead).iterations == 1 + np.flatnonzero(small)[0]


def test_an_exact_preconditioner_or_guess_needs_one_product():
    exact = np.linalg.solve(A, B)
    for options in ({"precondition": np.linalg.inv(A).dot}, {"guess": -3 * exact}):
        found = solve(100, tolerance=1e-9, **options)
        assert found.iterations == 1
        assert_allclose(found.x, exact)


def test_any_guess_keeps_finite_termination():
    assert_allclose(solve(SIZE, guess=GUESS).x, np.linalg.solve(A, B), rtol=1e-6)


def test_a_guess_with_no_curvature_is_dropped():
    assert_allclose(solve(3, guess=np.zeros(SIZE)).x, solve(3).x)


@pytest.mark.parametrize("diagonal", [[-1, -2, -3], [0, 0, 0], [4, 1, -1], [4, 1, 0]], ids=str)
def test_negative_or_zero_curvature_gives_a_finite_descent_direction(diagonal):
    matrix, b = np.diag(np.array(diagonal, float)), np.array([1.0, 1.0, 0.5])
    found = solve(50, matrix, b, 0.0, tolerance=1e-9)
    assert b @ found.x > 0
    assert np.linalg.norm(found.x) < 1e6
    assert found.curvature == pytest.approx(found.x @ matrix @ found.x)
