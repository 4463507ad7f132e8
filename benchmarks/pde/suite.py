"""Problems on boxes with computed solutions, in a form that DeepXDE can take too."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from keras import ops

from benchmarks.pde import solutions
from benchmarks.pde.case import Case
from keras_cg import Box, Term, derivatives


@dataclasses.dataclass(frozen=True)
class Condition:
    """On some faces of the box, the derivative `order` equals `compute_values(points, xp)`."""

    faces: list[tuple[int, int]]  # A column, and 0 for its lower bound or 1 for its upper.
    compute_values: Callable[[Any, Any], Any] = lambda points, xp: 0 * points[:, :1]
    order: tuple[int, ...] = ()

    def compute_residuals(self, u: Any, points: Any) -> Any:
        actual = derivatives(u, points, [self.order])[0] if self.order else u(points)
        return actual - self.compute_values(points, ops)


@dataclasses.dataclass(frozen=True)
class BoxProblem:
    box: Box
    orders: list[tuple[int, ...]]
    equation: Callable[..., list[Any]]  # Of the points, the unknown constant and the derivatives.
    conditions: dict[str, Condition]
    solution: Callable[[np.ndarray], np.ndarray]
    width: int = 20
    depth: int = 4
    compute_features: Callable[[Any], Any] | None = None
    reading_count: int = 0  # Noisy values of the solution. With some, the constant is trained.
    equation_weight: float = 1.0  # For DeepXDE, which does not balance its terms.

    def create_domain(self, condition: Condition) -> Any:
        faces = []
        for column, side in condition.faces:
            corners = np.array([self.box.low, self.box.high])
            corners[:, column] = corners[side, column]
            faces.append(Box(*corners))
        return reduce(operator.or_, faces)

    def create_readings(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(1)
        points = self.box(self.reading_count, random)
        return points, self.solution(points) + 0.01 * random.normal(size=(len(points), 1))

    def create_case(self) -> Case:
        def compute_residuals(u: Any, points: Any) -> Any:
            return self.equation(points, u.constant, *derivatives(u, points, self.orders))

        terms = {"equation": Term(compute_residuals, self.box)}
        for name, condition in self.conditions.items():
            terms[name] = Term(condition.compute_residuals, self.create_domain(condition))
        if self.reading_count:
            terms["measured"] = Term(lambda u, p, y: u(p) - y, self.create_readings())
        if self.box.dimension > 2:
            points = self.box(20_000, np.random.default_rng(2))
        else:
            axes = map(np.linspace, self.box.low, self.box.high, (401, 51))
            points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
        options = self.width, self.depth, self.compute_features, self.reading_count > 0
        return Case(terms, points, self.solution(points), *options)


def compute_navier_stokes_residuals(reynolds: float, f: Any, *gradients: Any) -> list[Any]:
    """`f` holds the two velocities and the pressure. `gradients` are f_x, f_y, f_xx and f_yy."""
    f_x, f_y, f_xx, f_yy = gradients
    transport = f[:, :1] * f_x + f[:, 1:2] * f_y - (f_xx + f_yy) / reynolds
    return [transport[:, :1] + f_x[:, 2:], transport[:, 1:2] + f_y[:, 2:], f_x[:, :1] + f_y[:, 1:2]]


def _compute_ks_residuals(p: Any, _: Any, u: Any, u_t: Any, u_x: Any, *even: Any) -> list[Any]:
    advection, diffusion, hyperdiffusion = solutions.KS_COEFFICIENTS
    return [u_t + advection * u * u_x + diffusion * even[0] + hyperdiffusion * even[1]]


def _compute_periodic_features(frequency: float, points: Any) -> Any:
    angle = frequency * points[:, :1]
    return ops.concatenate([ops.cos(angle), ops.sin(angle), points[:, 1:]], axis=1)


def _list_faces(column_count: int) -> list[tuple[int, int]]:
    return [(column, side) for column in range(column_count) for side in (0, 1)]


FLOW_ORDERS = [(), (0,), (1,), (0, 0), (1, 1)]
_INITIAL, _WALLS = [(1, 0)], Condition(_list_faces(1))
_BURGERS = BoxProblem(
    Box([-1, 0], [1, 1]),
    [(), (0,), (1,), (0, 0)],
    lambda p, _, u, u_x, u_t, u_xx: [u_t + u * u_x - solutions.VISCOSITY * u_xx],
    {"initial": Condition(_INITIAL, lambda p, xp: -xp.sin(np.pi * p[:, :1])), "walls": _WALLS},
    solutions.compute_burgers,
)
_HELMHOLTZ = BoxProblem(
    Box([-1, -1], [1, 1]),
    [(), (0, 0), (1, 1)],
    lambda p, _, u, u_xx, u_yy: [
        u_xx + u_yy + u - (1 - 17 * np.pi**2) * solutions.compute_helmholtz(p, ops)
    ],
    {"boundary": Condition(_list_faces(2))},
    solutions.compute_helmholtz,
    equation_weight=1e-4,
)
SUITE = {
    "burgers": _BURGERS,
    "allen-cahn": BoxProblem(
        Box([-1, 0], [1, 1]),
        [(), (1,), (0, 0)],
        lambda p, _, u, u_t, u_xx: [u_t - 1e-4 * u_xx + 5 * u * (u * u - 1)],
        {"initial": Condition(_INITIAL, lambda p, xp: p[:, :1] ** 2 * xp.cos(np.pi * p[:, :1]))},
        solutions.compute_allen_cahn,
        compute_features=partial(_compute_periodic_features, np.pi),
    ),
    "wave": BoxProblem(
        Box([0, 0], [1, 1]),
        [(0, 0), (1, 1)],
        lambda p, _, u_xx, u_tt: [u_tt - 4 * u_xx],
        {
            "initial": Condition(_INITIAL, solutions.compute_wave),
            "initial_velocity": Condition(_INITIAL, order=(1,)),
            "walls": _WALLS,
        },
        solutions.compute_wave,
    ),
    "kuramoto-sivashinsky": BoxProblem(
        Box([0, 0], [2 * np.pi, 0.25]),
        [(), (1,), (0,), (0, 0), (0, 0, 0, 0)],
        _compute_ks_residuals,
        {"initial": Condition(_INITIAL, lambda p, xp: xp.cos(p[:, :1]) * (1 + xp.sin(p[:, :1])))},
        solutions.compute_kuramoto_sivashinsky,
        compute_features=partial(_compute_periodic_features, 1.0),
    ),
    "helmholtz": _HELMHOLTZ,
    "kovasznay": BoxProblem(
        Box([-0.5, -0.5], [1, 1.5]),
        FLOW_ORDERS,
        lambda p, _, *f: compute_navier_stokes_residuals(solutions.REYNOLDS, *f),
        {"boundary": Condition(_list_faces(2), solutions.compute_kovasznay)},
        solutions.compute_kovasznay,
    ),
    "poisson-5d": BoxProblem(
        Box([0] * 5, [1] * 5),
        [(column, column) for column in range(5)],
        lambda p, _, *second: [sum(second) + np.pi**2 * solutions.compute_poisson(p, ops)],
        {"boundary": Condition(_list_faces(5), solutions.compute_poisson)},
        solutions.compute_poisson,
    ),
    "inverse-heat": BoxProblem(
        Box([0, 0], [1, 1]),
        [(1,), (0, 0)],
        lambda p, diffusivity, u_t, u_xx: [u_t - diffusivity * u_xx],
        {"walls": _WALLS},
        solutions.compute_heat,
        reading_count=500,
    ),
}
BOX_PROBLEMS = SUITE | {
    "helmholtz-3x24": dataclasses.replace(_HELMHOLTZ, width=24, depth=3),
    "burgers-64": dataclasses.replace(_BURGERS, width=64),
    "burgers-128": dataclasses.replace(_BURGERS, width=128),
}
