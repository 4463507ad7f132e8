import itertools
import math

import numpy as np
import pytest

from keras_cg.numerics.step_control import (
    LevenbergMarquardt,
    Trial,
    generate_backtracking_trials,
    is_sufficient,
)

GRADIENT, MATRIX, STEP = np.array([1.0, -2.0]), np.array([[3.0, 1], [1, 2]]), np.array([-1.0, 2.0])
FIRST = Trial(STEP, GRADIENT @ STEP, STEP @ MATRIX @ STEP, damping=0.5)


def evaluate_quadratic(step):
    return GRADIENT @ step + step @ MATRIX @ step / 2


def test_each_halving_predicts_the_change_of_a_quadratic():
    for k, trial in enumerate(itertools.islice(generate_backtracking_trials(FIRST), 5)):
        assert trial.size == 0.5**k
        assert np.array_equal(trial.step, STEP * trial.size)
        assert trial.predicted_change == pytest.approx(evaluate_quadratic(trial.step))


def test_halvings_end():
    assert len(list(itertools.islice(generate_backtracking_trials(FIRST), 5000))) < 5000


def test_best_decrease_is_the_minimum_along_the_line():
    lowest = min(evaluate_quadratic(alpha * STEP) for alpha in np.linspace(0, 2, 2001))
    assert FIRST.best_decrease == pytest.approx(-lowest, rel=1e-5)
    assert FIRST._replace(curvature=0.0).best_decrease == math.inf


@pytest.mark.parametrize(
    ("change", "slope", "expected"),
    [
        (-0.11, -1, True),
        (-0.09, -1, False),
        (0.0, 0, False),
        (0.05, 1, False),
        (math.nan, -1, False),
        (-math.inf, -1, False),
    ],
)
def test_sufficient_decrease(change, slope, expected):
    assert is_sufficient(change, slope, 0.1) == expected


@pytest.mark.parametrize(
    ("ratio", "factor"), [(0.76, 0.5), (0.75, 1), (0.25, 1), (0.24, 3), (-1, 3), (math.nan, 3)]
)
def test_damping_follows_the_ratio(ratio, factor):
    assert LevenbergMarquardt(drop=0.5, boost=3)(2.0, ratio) == 2 * factor
