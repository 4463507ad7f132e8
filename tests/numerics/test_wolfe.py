import math

import numpy as np
import pytest
from scipy.optimize import line_search

from keras_cg.numerics.wolfe import first_cg_step, strong_wolfe


def evaluate_oscillation(a):
    """A rounded |a - 1| plus a sine, with many stationary points."""
    base, slope = math.hypot(a - 1, 0.01), (a - 1) / math.hypot(a - 1, 0.01)
    w = 39 * math.pi / 2
    return base + 0.99 * math.sin(w * a) / w, slope + 0.99 * math.cos(w * a)


def evaluate_parabola(a):
    return (a - 2) ** 2, 2 * (a - 2)


LINES = {
    "parabola": evaluate_parabola,
    "flat tail": lambda a: (-a / (a * a + 2), (a * a - 2) / (a * a + 2) ** 2),
    "flat start": lambda a: (
        (a + 0.1) ** 5 - 2 * (a + 0.1) ** 4,
        5 * (a + 0.1) ** 4 - 8 * (a + 0.1) ** 3,
    ),
    "wall": lambda a: (math.exp(a / 2) - 9 * a, math.exp(a / 2) / 2 - 9),
    "wiggly": evaluate_oscillation,
}


def search(line, step, curvature=0.1, **options):
    """The result, and the steps that were tried."""
    tried = []

    def evaluate(a):
        tried.append(a)
        return line(a)

    return strong_wolfe(evaluate, *line(0.0), step, curvature=curvature, **options), tried


@pytest.mark.parametrize("name", LINES)
def test_meets_the_conditions_from_any_first_step(name):
    line = LINES[name]
    value, slope = line(0.0)
    for curvature in (0.01, 0.1, 0.9):
        for first in 10.0 ** np.arange(-6, 4):
            step, tried = search(line, first, curvature)
            assert step == tried[-1]
            assert line(step)[0] <= value + 1e-4 * step * slope
            assert abs(line(step)[1]) <= curvature * -slope


@pytest.mark.parametrize("name", ["parabola", "flat tail", "flat start", "wall"])
def test_a_tight_search_finds_scipys_minimum(name):
    line = LINES[name]
    functions = (lambda x: line(x[0])[0]), (lambda x: np.array([line(x[0])[1]]))
    expected = line_search(*functions, np.zeros(1), np.ones(1), c2=1e-3, maxiter=30)[0]
    assert search(line, 1.0, 1e-3)[0] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(("first", "evaluations"), [(2.1, 1), (0.1, 2), (3.0, 2), (500.0, 2)])
def test_a_parabola_takes_one_interpolation_at_most(first, evaluations):
    assert len(search(evaluate_parabola, first)[1]) == evaluations


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_every_threshold_is_relative(scale):
    tried = search(evaluate_oscillation, 10.0)[1]
    assert search(lambda a: np.multiply(scale, evaluate_oscillation(a)), 10.0)[1] == tried
    stretched = search(
        lambda a: np.divide(evaluate_oscillation(a / scale), [1, scale]), 10 * scale
    )[1]
    assert stretched == [scale * step for step in tried]


@pytest.mark.parametrize(
    "bad", [(math.nan, math.nan), (math.inf, 1.0), (-math.inf, -1.0), (0.0, math.nan)]
)
def test_backs_away_from_results_that_are_not_finite(bad):
    step, _ = search(lambda a: evaluate_parabola(a) if a < 3 else bad, 1e9)
    assert step == pytest.approx(2, abs=0.2)


def test_slopes_decide_when_float32_rounding_hides_the_decrease():
    def line(a):
        value, slope = evaluate_parabola(a)
        return np.float32(1 + 1e-9 * value) + np.float32(2e-7) * (a > 0), 1e-9 * slope

    assert search(line, 0.3)[0] == pytest.approx(2)
    assert search(line, 0.3, noise=1e-15)[0] is None


def evaluate_kink(a):
    return abs(a - 1), math.copysign(1, a - 1)


@pytest.mark.parametrize("line", [evaluate_kink, lambda a: (-a, -1.0)], ids=["kink", "unbounded"])
@pytest.mark.parametrize("cap", [1, 4, 25, 1000])
def test_returns_the_lowest_step_when_no_slope_is_small(line, cap):
    step, tried = search(line, 0.3, max_evaluations=cap)
    assert len(tried) <= cap
    assert math.isfinite(step)
    assert line(step)[0] == min(line(a)[0] for a in tried)


@pytest.mark.parametrize("trial", [(2.0, -1.0), (1.0, -1.0), (math.nan, math.nan)])
def test_returns_none_when_nothing_lowers_the_value(trial):
    assert search(lambda a: trial if a else (1.0, -1.0), 1.0)[0] is None


@pytest.mark.parametrize(
    ("name", "bad"),
    [("value", math.nan), ("slope", 0.0), ("step", -1.0), ("curvature", 1), ("max_evaluations", 0)],
)
def test_bad_argument(name, bad):
    arguments = {"value": 4.0, "slope": -4.0, "step": 1.0, "curvature": 0.5} | {name: bad}
    with pytest.raises(ValueError, match=f"`{name}` must be .* Received: {name}={bad}"):
        strong_wolfe(evaluate_parabola, **arguments)


def test_first_cg_step_repeats_the_last_gain_but_at_most_doubles():
    assert first_cg_step(-16.0, 3.0, -8.0) * -16 == 3 * -8
    assert first_cg_step(-1.0, 3.0, -8.0) == 6
