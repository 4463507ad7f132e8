"""The selection of points, term factors and best weights, with no training."""

import dataclasses

import keras
import numpy as np
import pytest

from keras_cg import Ball, Box, Polygon, Term
from keras_cg.backend import backend
from keras_cg.backend.device_profile import PROFILES
from keras_cg.data.geometry.quadrature import draw_sobol_points
from keras_cg.model.residuals import balance, collocation
from keras_cg.model.residuals.bound_term import BoundTerm
from keras_cg.model.residuals.causal import find_time_axis
from keras_cg.model.residuals.plan import Plan
from keras_cg.model.residuals.pool import PoolKernels


@dataclasses.dataclass(eq=False)
class FakeTerm:
    name: str
    weight: float = 1.0
    arrays: list | None = None
    dimension: int = 1
    width: int = 1

    @property
    def is_data(self):
        return self.arrays is not None


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_selection_favors_large_residuals_and_estimates_the_weighted_loss(mode, monkeypatch):
    random = np.random.default_rng(0)
    residuals, weights = random.normal(size=(2048, 2)) ** 3, np.linspace(1, 0.01, 2000)
    squares = np.mean(residuals[:2000] ** 2, axis=1)
    kernels = PoolKernels(backend.Replicas(keras.Sequential()), mode, "float64")
    chunks = list(map(backend.to_tensor, np.split(residuals, 2)))
    perturbed = backend.to_tensor(residuals[:1024] + np.array([1, 3]))

    downloads = []
    monkeypatch.setattr(backend, "to_numpy", lambda t: downloads.append(len(t)) or np.asarray(t))
    pool = kernels.create_pool([squares], chunks, perturbed, np.array([weights, weights]))
    assert pool.loss == pytest.approx(squares.mean())
    assert pool.causal_loss == pytest.approx(np.average(squares, weights=weights))
    assert pool.sensitivities == pytest.approx([1, 9])
    draws = [kernels.select_points(pool, 300, 1 - random.random(2000)) for _ in range(200)]
    assert max(downloads) == 300
    assert np.mean([selected.mean() for (selected,), _ in draws]) > 2.5 * squares.mean()
    estimate = np.mean([selected @ factors for (selected,), factors in draws])
    assert estimate == pytest.approx(pool.causal_loss, rel=0.01)


def test_sobol_points_have_a_lower_discrepancy_than_random_ones():
    circle = Ball([0, 0], 1).boundary.with_normals()
    points, normals = draw_sobol_points(circle, 3072, np.random.default_rng(0))
    assert points.shape == normals.shape == (3072, 2)
    assert abs(points.mean(axis=0)).max() < 1e-4  # The standard error of random points is 1e-2.


def test_terms_are_balanced_unless_the_user_has_weighted_them():
    plan = Plan(sensitivities={"a": np.log(1e8), "b": 0.0, "c": np.log(2)})
    terms = [FakeTerm("a"), FakeTerm("b", 3, arrays=[]), FakeTerm("c")]
    assert balance.compute_factors(plan, terms, True) == pytest.approx({"a": 1e-6, "b": 3, "c": 1})
    assert balance.compute_factors(plan, terms, False)["a"] == pytest.approx(2e-8)
    weighted = [FakeTerm("a"), FakeTerm("c", 5)]
    assert balance.compute_factors(plan, weighted, False) == {"a": 1, "c": 5}


def test_only_an_overfitted_term_with_a_share_of_the_loss_grows():
    fresh, fitted = {"a": 1.0, "b": 1.0, "c": 1e-6}, {"a": 1e-3, "b": 0.9, "c": 1e-12}
    terms, factors = list(map(FakeTerm, fresh)), dict.fromkeys(fresh, 1.0)
    losses = {"initial": fresh, "fresh": fresh, "fitted": fitted}
    names = collocation.select_growing_terms(Plan(), terms, factors, **losses, is_at_minimum=False)
    assert names == {"a"}


@pytest.mark.parametrize(("device", "expected"), [("cpu", [512, 256]), ("gpu", [4096, 2048])])
def test_point_counts_follow_the_device_profile(device, expected):
    plan, terms = Plan(), [FakeTerm("interior", dimension=2), FakeTerm("boundary")]
    collocation.PointBudget(terms, PROFILES[device]).initialize_counts(plan, 1)
    assert list(plan.counts.values()) == expected


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        (np.mgrid[0:1:50j, 0:1:50j].reshape(2, -1).T, 2),
        (np.random.default_rng(0).uniform(size=(20, 2)), 2),
        (np.mgrid[0:1:50j, 0:0:1j].reshape(2, -1).T, 1),
        (Box([0, 0], [1, 1]).boundary(100, np.random.default_rng(0)), 1),
        (np.array([[0.0], [1.0]]), 0),
    ],
)
def test_the_dimension_of_arrays_is_that_of_their_region(points, expected):
    network = keras.Sequential([keras.Input(points.shape[1:]), keras.layers.Dense(1)])
    assert (
        BoundTerm("data", Term(lambda u, p: u(p), points), network, "float32").dimension == expected
    )


SQUARE, BOTTOM, TOP = Box([0, 0], [1, 1]), Box([0, 0], [1, 0]), Box([0, 1], [1, 1])
LEFT, RIGHT = Box([0, 0], [0, 1]), Box([1, 0], [1, 1])
TRIANGLE = Polygon([[0, 0], [1, 0], [0.5, 1]])
READINGS = np.random.default_rng(0).uniform(size=(20, 2))


def compute_value(u, points):
    return u(points)


def compute_jump(u, points):
    return u(points) - u(points + np.float32([1, 0]))


@pytest.mark.parametrize(
    ("interior", "conditions", "expected"),
    [
        (SQUARE, [BOTTOM, LEFT, RIGHT], (1, 0)),
        (SQUARE, [BOTTOM | LEFT | RIGHT], (1, 0)),
        (SQUARE, [RIGHT, TOP | BOTTOM], (0, 1)),
        (SQUARE, [READINGS * [1, 0], LEFT | RIGHT], (1, 0)),
        (SQUARE, [SQUARE.boundary], None),
        (SQUARE, [BOTTOM, LEFT | RIGHT, READINGS], None),
        (SQUARE, [BOTTOM, TOP, Term(compute_jump, LEFT)], None),
        (TRIANGLE, [TRIANGLE.boundary], None),
    ],
    ids=["faces", "union", "terminal", "arrays", "steady", "readings", "periodic", "triangle"],
)
def test_only_an_initial_value_problem_has_a_time_axis(interior, conditions, expected):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    terms = [t if isinstance(t, Term) else Term(compute_value, t) for t in [interior, *conditions]]
    axis = find_time_axis([BoundTerm(f"t{i}", t, network, "float32") for i, t in enumerate(terms)])
    assert (axis and (axis.column, axis.start)) == expected
