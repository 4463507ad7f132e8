"""Dense self-scaled Broyden on all the data."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_cg import limits
from keras_cg.numerics import broyden
from keras_cg.numerics.vectors import to_numpy
from keras_cg.numerics.wolfe import LBFGS_CURVATURE
from keras_cg.objective.point import Point
from keras_cg.optimizers.full_batch import FullBatchOptimizer, Scales, Step, refuse_keras_options
from keras_cg.optimizers.line_search import compute_secant_pair, take_wolfe_step
from keras_cg.optimizers.state import Record, State


@dataclasses.dataclass
class Inverse(Record):
    """See `numerics.broyden`."""

    prefix = "bfgs"
    upper: np.ndarray | None = None  # H. Only its upper triangle counts.


@keras.saving.register_keras_serializable(package="keras_cg")
class BFGS(FullBatchOptimizer):
    """A dense quasi-Newton method: self-scaled Broyden updates, with a strong Wolfe search.

    It needs gradients alone, so it serves losses that are no sum of squares. For P weights it keeps
    a P × P matrix on the host, and a second during a step: 16 P² bytes, which must fit in
    `keras_cg.limits.CACHE_BYTES`. The model must be wrapped, or be `Residuals`.

    Args:
        seed: The seed for random layers, as in `NewtonCG`.
        **kwargs: `name`.

    Raises:
        ValueError: For an option such as `learning_rate`; in `fit`, if the matrix does not fit.

    Example:
        ```python
        model = keras_cg.wrap(network)
        model.compile(optimizer=keras_cg.BFGS(), loss="mse")
        model.fit(x, y, epochs=30)
        ```

    Reference:
        Urbán, Stefanou and Pons, "Unveiling the optimization process of physics informed neural
        networks".
    """

    def __init__(self, *, seed: int | None = None, **kwargs: Any) -> None:
        refuse_keras_options("BFGS", kwargs)
        super().__init__(seed=seed, **kwargs)

    def compute_step(self, point: Point, state: State) -> Step:
        _check_size(point.objective.layout.size)
        step, _ = take_wolfe_step(point, state, _propose, Inverse, LBFGS_CURVATURE)
        if step.stop_reason is None:
            s, y = map(to_numpy, compute_secant_pair(point, step.point))
            curvature = -step.step_size * float(s @ point.gradient)
            upper = state.get_record(Inverse).upper
            upper = broyden.update_inverse_hessian(upper, s, y, curvature, _get_scales(state))
            state.set_record(Inverse(upper))
        return step

    def get_record_types(self) -> tuple[type[Record], ...]:
        return (Inverse,)


def _propose(point: Point, state: State) -> tuple[np.ndarray, float]:
    gradient, upper = to_numpy(point.free_gradient), state.get_record(Inverse).upper
    return broyden.compute_direction(gradient, upper, _get_scales(state)), 1.0


def _get_scales(state: State) -> Any:
    """The weights keep their own units, unless a fallback search has measured better ones."""
    scales = state.get_record(Scales).sqrt_hessian_diagonal
    return 1.0 if scales is None else scales


def _check_size(weight_count: int) -> None:
    required_bytes = 16 * weight_count**2
    if required_bytes > limits.CACHE_BYTES:
        raise ValueError(
            f"BFGS needs {required_bytes / 2**30:.3g} GiB for {weight_count:,} weights, "
            f"and `keras_cg.limits.CACHE_BYTES` allows {limits.CACHE_BYTES / 2**30:.3g} GiB. Use "
            "`LBFGS()` or `NewtonCG()`, or raise that limit."
        )
