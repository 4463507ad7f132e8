"""Domains against known measures, moments and the divergence theorem."""

from math import pi, sqrt

import numpy as np
import pytest

from keras_cg.data.geometry.quadrature import create_quadrature_rule
from keras_cg.data.geometry.shapes import Ball, Box, Polygon

SQUARE = Box([0, 0], [1, 1])
PLATE = Box([-1, -1], [1, 1]) - Ball([0, 0], 0.3)
PLATE_AREA, PLATE_PERIMETER = 4 - 0.09 * pi, 8 + 0.6 * pi
BRACKET = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]
COMB = [[0, 0], [4, 0], [4, 2], [3, 1], [2, 2], [1, 1], [0, 2], [0, 0]]
LENS_AREA = 2 * pi / 3 - sqrt(3) / 2

# The domain, its volume and the area of its boundary.
SOLIDS = {
    "interval": (Box([1], [4]), 3, 2),
    "cuboid": (Box([0, 0, 0], [1, 2, 3]), 6, 22),
    "face": (Box([0, 5, 0], [1, 5, 3]), 3, 8),
    "1-ball": (Ball([1], 2), 4, 2),
    "disc": (Ball([1, 2], 2), 4 * pi, 4 * pi),
    "5-ball": (Ball([0] * 5, 1), 8 * pi**2 / 15, 8 * pi**2 / 3),
    "bracket": (Polygon(BRACKET), 3, 8),
    "clockwise comb": (Polygon(COMB[::-1]), 6, 8 + 4 * sqrt(2)),
    "plate": (PLATE, PLATE_AREA, PLATE_PERIMETER),
    "adjacent boxes": (Box([0, 0], [0.3, 1]) | Box([0.1 + 0.2, 0], [1, 2]), 1.7, 6),
    "overlapping boxes": (SQUARE | Box([0.5, 0], [2, 1]), 2, 6),
    "repeated box": (SQUARE | SQUARE, 1, 4),
    "notch": (Box([0, 0], [2, 2]) - Box([1, 1], [2, 2]), 3, 8),
    "adjacent difference": (SQUARE - Box([1, 0], [2, 1]), 1, 4),
    "diagonal cut": (SQUARE - Polygon([[0, 0], [1, 0], [1, 1]]), 0.5, 2 + sqrt(2)),
    "refilled hole": (PLATE | Ball([0, 0], 0.3), 4, 8),
    "lens": (Ball([0, 0], 1) & Ball([1, 0], 1), LENS_AREA, 4 * pi / 3),
    "two discs": (Ball([0, 0], 1) | Ball([1, 0], 1), 2 * pi - LENS_AREA, 8 * pi / 3),
    "half ball": (Ball([0] * 3, 1) & Box([0, -1e6, -1e6], [1e6] * 3), 2 * pi / 3, 3 * pi),
    "prism": (PLATE * Box([0], [2]), 2 * PLATE_AREA, 2 * PLATE_AREA + 2 * PLATE_PERIMETER),
    "slice": (Box([7], [7]) * PLATE, PLATE_AREA, PLATE_PERIMETER),
    "pipe": (Box([0] * 3, [2] * 3) - Ball([1, 1], 0.5) * Box([0], [2]), 8 - pi / 2, 24 + 1.5 * pi),
    "timestamps": (Box([1.7e9, 0], [1.7e9 + 4, 1]) - Ball([1.7e9, 0], 1), 4 - pi / 4, 8 + pi / 2),
}


def sample(domain, count=20_000):
    return domain(count, np.random.default_rng(0))


def estimate_measure(domain):
    uniforms = np.random.default_rng(1).random((100_000, domain.uniform_count))
    return domain.proposal_measure * domain.propose(uniforms).is_accepted.mean()


@pytest.mark.parametrize(("domain", "volume", "area"), SOLIDS.values(), ids=SOLIDS)
def test_measures_and_normals_satisfy_the_divergence_theorem(domain, volume, area):
    assert estimate_measure(domain) == pytest.approx(volume, rel=0.01)
    assert estimate_measure(domain.boundary) == pytest.approx(area, rel=0.01)
    interior, (points, normals) = sample(domain), sample(domain.boundary.with_normals())
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1)
    assert domain.contains(interior[:500]).all()
    assert domain.contains(points[:500]).all()
    assert domain.boundary.contains(points[:500]).all()
    assert domain.boundary.contains(interior[:500]).mean() < 0.01
    # ∮ x³ n dS = ∫ 3 x² dV in each column holds only if both samplers are uniform.
    center = interior.mean(axis=0)
    fluxes = area * (points - center) ** 3 * normals
    sources = volume * 3 * (interior - center) ** 2
    standard_error = np.sqrt((fluxes.var(axis=0) + sources.var(axis=0)) / len(points))
    assert (abs(fluxes.mean(axis=0) - sources.mean(axis=0)) <= 4 * standard_error + 1e-9).all()


def test_overlaps_are_not_sampled_twice():
    assert np.mean(sample(SQUARE | Box([0.5, 0], [2, 1]))[:, 0] < 1) == pytest.approx(0.5, abs=0.01)
    bottom, left = (SQUARE.boundary.filter(lambda p, c=c: p[:, c] < 0.5) for c in (1, 0))
    assert estimate_measure(bottom | left) == pytest.approx(3, rel=0.01)


def test_a_union_of_faces_is_uniform_by_length():
    points = sample(Box([0, 0], [0, 1]) | Box([0, 2], [3, 2]))
    assert ((points[:, 0] == 0) | (points[:, 1] == 2)).all()
    assert np.mean(points[:, 1] == 2) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_coinciding_boundaries_have_the_normals_of_the_left_operand(sign):
    left, right = (Ball([0, 0], 0.3).boundary, PLATE.boundary)[::sign]
    points, normals = sample((left & right).with_normals())
    np.testing.assert_allclose(normals, sign * points / 0.3)


def test_normals_keep_the_columns_of_their_own_space():
    hole = PLATE.boundary.filter(lambda points: np.linalg.norm(points, axis=1) < 0.5)
    points, normals = sample(hole.with_normals() * Box([0], [10]))
    np.testing.assert_allclose(normals, -points[:, :2] / 0.3)
    assert points[:, 2].mean() == pytest.approx(5, abs=0.1)
    assert sample(hole * Box([0], [10])).shape == (20_000, 3)


def test_contains_is_the_closure_of_the_interior():
    points = [[0, 0], [1, 1], [2, 1], [1.5, 1], [2, 1.5], [2, 2], [1.5, 1.5], [-1e-6, 0]]
    for bracket in (Polygon(BRACKET), Box([0, 0], [2, 2]) - Box([1, 1], [2, 2])):
        assert bracket.contains(points).tolist() == [True] * 4 + [False] * 4


def test_a_thin_polygon_needs_no_rejection():
    points = sample(Polygon([[0, 0], [1, 1], [1, 1 + 1e-7]]))
    assert points[:, 0].mean() == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("domain", "integrand", "expected", "tolerance"),
    [
        (Box([0, 3], [2, 3]), lambda p: np.exp(p[:, 0]), np.expm1(2), 1e-8),
        (Box([4], [4]), lambda p: p[:, 0], 4, 1e-12),
        (Ball([0, 0], 1), lambda p: np.exp(-(p**2).sum(1)), -pi * np.expm1(-1), 1e-6),
        (PLATE, lambda p: (p**2).sum(1), 8 / 3 - pi * 0.3**4 / 2, 1e-4),
        (PLATE.boundary.with_normals(), lambda p, n: (p * n).sum(1), 2 * PLATE_AREA, 1e-4),
    ],
)
def test_quadrature_matches_known_integrals(domain, integrand, expected, tolerance):
    arrays, weights = create_quadrature_rule(domain, 2048)
    assert weights @ integrand(*arrays) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Box([0, 1], [1, 0]), "nowhere below"),
        (lambda: Box([0, 0], [1]), "as long as"),
        (lambda: Box([0], [np.inf]), "finite"),
        (lambda: Ball([0, 0], 0), "`radius` must be a positive"),
        (lambda: Polygon([[0, 0], [1, 1]]), "three or more"),
        (lambda: Polygon([[0, 0], [1, 1], [2, 2]]), "positive area"),
        (lambda: Polygon([[0, 0], [3, 2], [3, 0], [0, 1]]), "crossing edges"),
        (lambda: SQUARE - Ball([0], 1), "same number of columns"),
        (lambda: SQUARE | SQUARE.boundary, "same dimension"),
        (lambda: SQUARE.with_normals(), "part of a `boundary`"),
        (lambda: SQUARE.filter(np.isfinite).boundary, "has no `boundary`"),
        (lambda: (Box([0, 0], [1, 0]) - Ball([0, 0], 0.5)).boundary, "span the same columns"),
        (lambda: sample(SQUARE.filter(np.isfinite)), "a boolean for each of 20000 points"),
        (lambda: SQUARE.contains([0, 0]), r"\(points, 2\)"),
        (lambda: sample(Box([0], [1]) & Box([1], [2])), "is empty"),
        (lambda: sample(Box([1], [1]).boundary), "is empty"),
    ],
)
def test_invalid_domains_are_rejected(create, message):
    with pytest.raises(ValueError, match=message):
        create()
