"""Limited-memory BFGS on all the data."""

import dataclasses
from typing import Any

import keras

from keras_cg.arguments import check_count
from keras_cg.numerics import lbfgs
from keras_cg.numerics.vectors import Vector
from keras_cg.numerics.wolfe import LBFGS_CURVATURE
from keras_cg.objective.point import Point
from keras_cg.optimizers.full_batch import FullBatchOptimizer, Scales, Step, refuse_keras_options
from keras_cg.optimizers.line_search import compute_secant_pair, take_wolfe_step
from keras_cg.optimizers.state import Record, State


@dataclasses.dataclass
class Pairs(Record):
    """The memory of `numerics.lbfgs`. A file holds each sequence as one matrix."""

    prefix = "lbfgs"
    past_steps: lbfgs.Memory | None = None
    past_changes: lbfgs.Memory | None = None


@keras.saving.register_keras_serializable(package="keras_cg")
class LBFGS(FullBatchOptimizer):
    """L-BFGS with a strong Wolfe search. The model must be wrapped; an epoch is one step.

    It needs gradients alone, so it also serves models that have no second derivative.

    Args:
        memory: The number of past steps that shape the direction. Each takes two copies of θ.
        seed: The seed for random layers, as in `NewtonCG`.
        **kwargs: `name`.

    Raises:
        ValueError: If `memory` is below 1, or for an option such as `learning_rate`.

    Example:
        ```python
        model = keras_cg.wrap(network)
        model.compile(optimizer=keras_cg.LBFGS(), loss="mse")
        model.fit(x, y, epochs=30)
        ```

    Reference:
        Nocedal, "Updating quasi-Newton matrices with limited storage", 1980.
    """

    def __init__(self, *, memory: int = 10, seed: int | None = None, **kwargs: Any) -> None:
        refuse_keras_options("LBFGS", kwargs)
        check_count("memory", memory)
        super().__init__(seed=seed, **kwargs)
        self.memory = memory

    def compute_step(self, point: Point, state: State) -> Step:
        step, _ = take_wolfe_step(point, state, self._propose, Pairs, LBFGS_CURVATURE)
        if step.stop_reason is None:
            pair = compute_secant_pair(point, step.point)
            steps, changes = self._load_pairs(point, state)
            state.set_record(Pairs(*lbfgs.append_pair(steps, changes, *pair, space=point.space)))
        return step

    def _propose(self, point: Point, state: State) -> tuple[Vector, float]:
        # The weights keep their own units, unless a fallback search has measured better ones.
        scales = state.get_record(Scales)
        if scales.sqrt_hessian_diagonal is not None:
            scales.sqrt_hessian_diagonal = point.space.convert(scales.sqrt_hessian_diagonal)
        steps, changes = self._load_pairs(point, state)
        gradient = point.free_gradient
        return lbfgs.compute_direction(
            gradient, steps, changes, scales.sqrt_hessian_diagonal, point.space
        ), 1.0

    def _load_pairs(self, point: Point, state: State) -> list[lbfgs.Memory]:
        """`memory` pairs in the point's space, whatever the optimizer that saved them kept."""
        space, pairs = point.space, state.get_record(Pairs)

        def load(rows: lbfgs.Memory | None) -> lbfgs.Memory:
            vectors = [] if rows is None else list(map(space.convert, rows[-self.memory :]))
            if len(vectors) == self.memory:
                return vectors
            zero = space.fill_like(point.weight_vector, 0.0)
            return [zero] * (self.memory - len(vectors)) + vectors

        return [load(pairs.past_steps), load(pairs.past_changes)]

    def get_record_types(self) -> tuple[type[Record], ...]:
        return (Pairs,)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "memory": self.memory}
