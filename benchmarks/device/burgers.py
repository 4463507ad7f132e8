"""Burgers' equation in float64, with four tanh layers of 20 units and default settings."""

from typing import Any

import keras
import numpy as np
from keras import ops

import keras_cg
from benchmarks import harness
from benchmarks.device import backends
from benchmarks.pde import solutions
from benchmarks.suite.blocks import build_mlp
from keras_cg import Box, Residuals, Term, derivatives


def solve_burgers(target: float, timeout: float) -> harness.Run:
    """Return the relative L2 error over time, compilation included."""
    backends.enable_float64()
    keras.utils.set_random_seed(0)
    points = np.mgrid[-1:1:401j, 0:1:51j].reshape(2, -1).T
    expected = solutions.compute_burgers(points)
    network = build_mlp(2, (20,) * 4, 1, "tanh")

    def compute_error() -> float:
        return np.linalg.norm(np.asarray(network(points)) - expected) / np.linalg.norm(expected)

    def compute_residual(u: Any, points: Any) -> Any:
        value, u_x, u_t, u_xx = derivatives(u, points, [(), (0,), (1,), (0, 0)])
        return u_t + value * u_x - solutions.VISCOSITY * u_xx

    def sample_walls(count: int, generator: np.random.Generator) -> np.ndarray:
        return np.column_stack([generator.choice([-1, 1], count), generator.uniform(0, 1, count)])

    recorder = harness.Recorder(compute_error, timeout, target=target, max_overhead=0.05)
    problem = Residuals(
        network,
        equation=Term(compute_residual, Box([-1, 0], [1, 1])),
        start=Term(lambda u, p: u(p) + ops.sin(np.pi * p[:, :1]), Box([-1, 0], [1, 0])),
        walls=Term(lambda u, p: u(p), sample_walls),
    )
    problem.compile(keras_cg.NewtonCG())
    problem.fit(epochs=harness.UNLIMITED_EPOCHS, callbacks=[recorder], verbose=0)
    return recorder.run
