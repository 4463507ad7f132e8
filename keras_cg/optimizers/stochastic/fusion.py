"""XLA for the gradient on TensorFlow's CPU, where `jit_compile="auto"` leaves it off.

XLA fuses the many small operations of attention, normalisation and recurrent layers, which saves
about a third of their gradient. It gains nothing on a few dense layers, and slows convolutions.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_cg.backend import backend
from keras_cg.data.examples import flatten_arrays
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from keras_cg.optimizers.stochastic.costs import Costs
from keras_cg.optimizers.stochastic.tuning import Tuning

_READ_SIZE = 4096


def find_fusion_start(
    objective: Objective, batch_size: int, example_count: float, tuning: Tuning
) -> float:
    """The examples after which a run over `example_count` switches to XLA, or infinity.

    The first steps do not wait for XLA, so that a run starts quickly and fails early.
    """
    (term,), replicas = objective.terms, objective.replicas
    if not objective.may_choose_xla or objective.mode != "graph" or backend.ALWAYS_USES_XLA:
        return math.inf
    example_cost = Costs.from_objective(objective).example
    is_repaid = (
        replicas.count == 1
        and not (term.has_convolutions or term.shapes_vary)
        and len(term.traits.calls) >= tuning.min_fused_call_count
        and batch_size * example_cost >= replicas.profile.step_overhead
        and example_count * example_cost >= tuning.min_fused_cost
    )
    return tuning.unfused_cost / example_cost if is_repaid else math.inf


def check_extreme_rows(point: Point) -> None:
    """Evaluate the rows with each array's extremes, since XLA accepts an index out of range."""
    (part,) = point.parts
    examples, extremes = part.term.readable_examples, []
    for rows in examples.split_rows(np.arange(examples.size), _READ_SIZE):
        arrays = [a.reshape(len(rows), -1) for a in flatten_arrays(examples.read(rows))]
        extremes.append([bound for a in arrays for bound in (a.max(axis=1), -1.0 * a.min(axis=1))])
    rows = np.concatenate(extremes, axis=1).argmax(axis=1)
    rows = np.resize(rows, len(rows) + -len(rows) % part.term.chunk_size)  # A traced shape.
    _ = part.replace_subset(part.term.create_subset(rows)).value


class FusedFunction:
    """`function` under XLA, or `fallback` once XLA has refused one of its operations."""

    def __init__(self, function: Callable[..., Any], fallback: Callable[..., Any]) -> None:
        self._fallback = fallback
        self._run: Callable[..., Any] = backend.Compiled(function, "xla", False)

    def __call__(self, *args: Any) -> Any:
        try:
            return self._run(*args)
        except Exception:  # Any other error is raised again by the fallback.
            self._run = self._fallback
        return self._fallback(*args)
