"""The base of optimizers that evaluate the objective themselves, and so need a wrapped model."""

import dataclasses
import random
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_cg.arguments import check_count
from keras_cg.data.examples import Examples
from keras_cg.numerics.threads import use_one_thread
from keras_cg.objective.non_finite import locate_non_finite
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from keras_cg.optimizers import migration
from keras_cg.optimizers.fallback_search import FallbackSearch
from keras_cg.optimizers.named_state import NamedState
from keras_cg.optimizers.scaling import ScalingState, calibrate_scalings
from keras_cg.optimizers.scaling_migration import TargetUnits
from keras_cg.optimizers.state import Arrays, Record, Run, State
from keras_cg.optimizers.stopping import diagnose_stop

# Options of Keras's optimizers that apply only to steps on mini-batches.
_MINI_BATCH_OPTIONS = {
    "learning_rate": "the step's length comes from a search",
    "weight_decay": "a search needs the penalty in the objective; give the layers a regulariser",
    **dict.fromkeys(
        ("clipnorm", "clipvalue", "global_clipnorm"), "a step is only taken if it lowers the loss"
    ),
    **dict.fromkeys(
        ("use_ema", "ema_momentum", "ema_overwrite_frequency"),
        "averaged weights would not be the ones that were accepted",
    ),
    "loss_scale_factor": "float16 derivatives are kept in range without it",
    "gradient_accumulation_steps": "gradients are summed over chunks already; see `batch_size`",
}
_PREFIX = "state."
_FORMAT = "format"
STEP_LOGS = (
    "gradient_norm",
    "step_size",
    "damping",
    "cg_iterations",
    "reduction_ratio",
    "stochastic_steps",
)


@dataclasses.dataclass
class Step:
    """A step's result. `point` is the accepted point, or the start if none was accepted."""

    point: Point
    step_size: float = 0.0
    damping: float = 0.0
    cg_iterations: int = 0
    reduction_ratio: float = 0.0
    stop_reason: str | None = None
    gradient_norm: float = 0.0
    stochastic_steps: int = 0

    def compute_logs(self) -> dict[str, Any]:
        logs = self.point.compute_logs()
        logs |= {"l2": l2} if (l2 := self.point.objective.penalty.l2) else {}
        return logs | {name: float(getattr(self, name)) for name in STEP_LOGS}


@dataclasses.dataclass
class Scales(Record):
    """From the last successful fallback search (`FallbackSearch.scales`)."""

    prefix = "scales"
    sqrt_hessian_diagonal: np.ndarray | None = None


class FullBatchOptimizer(NamedState):
    """A subclass supplies `compute_step`. This class makes each step atomic."""

    has_wrapped_model = False  # The wrapper's `compile` sets it.
    has_stochastic_phase = False  # If so, see `NewtonCG.start_stochastic_epoch`.
    steps_per_sample = 100  # Steps that `Residuals` takes before resampling its points.
    uses_forward_only_trials = False  # Whether trials get a forward pass alone.
    state: State
    _variables_hash: int | None = None  # A hash of the variables that the state belongs to.

    def __init__(
        self, *, needs_objective: bool = True, seed: int | None = None, **kwargs: Any
    ) -> None:
        if needs_objective:
            kwargs.setdefault("learning_rate", 1.0)  # Keras requires one.
        super().__init__(**kwargs)
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self.needs_objective, self.seed = needs_objective, seed
        self._latest: Step | None = None
        self._calibrated = weakref.WeakSet[Examples]()  # Examples whose scales are measured.
        self.state = State()
        if self.needs_objective:
            self.state.run.seed = random.getrandbits(31) if seed is None else seed

    def compute_step(self, point: Point, state: State) -> Step:
        """One step from `point`, whose gradient is finite and not zero. Changes only `state`."""
        raise NotImplementedError

    def prepare(self, objective: Objective) -> None:
        """Put the objective in standardised coordinates. It may commit a state and new weights."""
        key, examples = objective.layout.scaling_key, objective.terms[0].examples
        state, start = self.copy_state(objective), None
        needs_calibration = state.get_record(ScalingState).data_scales is None
        try:
            if needs_calibration or not (objective.is_resampled or examples in self._calibrated):
                state, start = calibrate_scalings(objective, state, self.get_fixed_l2())
                self.commit(objective, state, start)
                self._calibrated.add(examples)
            objective.set_scalings(state.get_record(ScalingState).to_scalings())
        finally:
            if objective.layout.scaling_key != key:
                self.discard_compiled()

    def get_fixed_l2(self) -> float:
        """The l2 that the user has set, if any."""
        return 0.0

    def discard_compiled(self) -> None:
        """Drop every point and compiled function, as the objective's coordinates have changed."""
        self._latest = None

    def update_objective(self, objective: Objective, state: State) -> bool:
        """Set the objective for the coming step. True if it is not the last step's."""
        return False

    def step(self, objective: Objective) -> Step:
        """One step on all the data."""
        self.check_learning_rate()
        with use_one_thread():
            self.broadcast_from_chief(objective)
            self.prepare(objective)
            return self._step(objective)

    def check_learning_rate(self) -> None:
        rate = float(keras.ops.convert_to_numpy(self.learning_rate))
        if (
            rate != 1 and not self.has_stochastic_phase
        ):  # Only a callback or a loop can have set it.
            refuse_keras_options(type(self).__name__, {"learning_rate": rate})

    def broadcast_from_chief(self, objective: Objective) -> None:
        """Copy the chief's weights and state, the seed included, if any worker's differ."""
        workers = objective.passes.workers
        if workers.count == 1:
            return
        variables = [*objective.layout.variables, *objective.non_trainable]
        if (arrays := workers.broadcast_variables(variables, self.state.to_arrays())) is not None:
            self.state = State(arrays)
            self.release()

    def copy_state(self, objective: Objective) -> State:
        """Return a mutable copy of the state, reset if the trainable variables have changed."""
        state, sizes = self.state.copy(), np.array(objective.layout.sizes)
        variables_hash = hash(tuple(map(id, objective.layout.variables)))
        # A loaded state is matched by sizes only.
        has_new_variables = self._variables_hash not in (None, variables_hash)
        if has_new_variables or not (
            state.run.sizes is None or np.array_equal(state.run.sizes, sizes)
        ):
            state = State()  # The trainable variables have changed.
            state.set_record(Run(self.state.run.seed, self.state.run.steps))
        state.run.sizes = sizes
        return state

    def _step(self, objective: Objective) -> Step:
        state = self.copy_state(objective)
        if has_changed := self.update_objective(objective, state):
            self._latest = None
        point = self._get_start_point(objective, state)
        norm = compute_gradient_norm(point)
        if not point.is_finite():
            return report_non_finite(point, norm)
        with np.errstate(all="ignore"):  # An overflow gives a non-finite loss, which is rejected.
            step = self.compute_step(point, state) if norm else run_fallback_search(point, state)
        step.gradient_norm = norm
        if objective.is_random or has_changed:
            step.stop_reason = None  # The next step's objective is different.
        state.run.steps += 1
        self.commit(objective, state, step.point)
        self._latest = step
        return step

    def release(self) -> None:
        """Release the latest point, which references the data."""
        self._latest = None
        self._calibrated.clear()

    def commit(
        self,
        objective: Objective,
        state: State,
        point: Point | None = None,
        updates: Sequence[tuple[Any, Any]] = (),
    ) -> None:
        """Adopt `state`, and assign `point` or `updates` to the model, even across a Ctrl-C."""
        updates = point.compute_variable_updates() if point else updates

        def write() -> None:
            if point:
                objective.trainable.write(point.weight_vector)
            for variable, value in [*updates, (self.iterations, state.run.steps)]:
                variable.assign(value)
            self.state = state
            self._variables_hash = hash(tuple(map(id, objective.layout.variables)))
            self._registry.weight_sizes = list(objective.layout.sizes)

        try:
            write()
        except KeyboardInterrupt:
            write()
            raise

    def _get_start_point(self, objective: Objective, state: State) -> Point:
        point = Point.at(objective, seed=int(state.create_rng("layers").integers(2**30)))
        latest = self._latest and self._latest.point  # It has its gradient already.
        if not latest or not latest.has_gradient_for(point):
            latest = None
        if not self.uses_forward_only_trials:
            return latest or point
        # Values from the gradient's pass may round differently from those of the trials.
        value = point.value
        return latest if latest and latest.value == value else point

    def build(self, variables: Sequence[Any]) -> None:
        # On JAX, `fit` takes the weights out of the model before a step, and an error loses them.
        if keras.backend.backend() == "jax" and not self.has_wrapped_model:
            self._reject_gradients()
        super().build(variables)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        self._reject_gradients()
        return super().apply(*args, **kwargs)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        self._reject_gradients()
        return super().stateless_apply(*args, **kwargs)

    def _reject_gradients(self) -> None:
        if self.needs_objective:
            raise TypeError(
                f"{type(self).__name__} evaluates the model itself, so the model must be wrapped "
                "before `compile`. Add this line:\n\n    model = keras_cg.wrap(model)\n"
            )

    def get_config(self) -> dict[str, Any]:
        return (
            {"name": self.name, "seed": self.seed} if self.needs_objective else super().get_config()
        )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[_FORMAT] = np.asarray(migration.FORMAT)
        for name, value in self.state.to_arrays().items():
            store[_PREFIX + name] = value
        self.prevent_positional_loading(store)

    def get_record_types(self) -> tuple[type[Record], ...]:
        """Return the record types that identify this optimizer's saved state."""
        return ()

    def has_custom_preconditioner(self) -> bool:
        return False

    def is_compatible(self, saved: Arrays) -> bool:
        """Whether `saved` has one of this optimizer's records, or only the common ones."""
        state = self._migrate_state(saved)
        prefixes = {key.partition(".")[0] for key in state}
        if not super().is_compatible(saved) or (Run.prefix in prefixes) != self.needs_objective:
            return False
        common = {Run.prefix, Scales.prefix, ScalingState.prefix, TargetUnits.prefix}
        return prefixes <= common or any(
            record_type.prefix in prefixes for record_type in self.get_record_types()
        )

    def restore(self, saved: Arrays) -> bool:
        others = {k: v for k, v in saved.items() if k != _FORMAT and not k.startswith(_PREFIX)}
        if not super().restore(others):
            return False
        self.state = State(self._migrate_state(saved))
        return True

    def _migrate_state(self, saved: Arrays) -> Arrays:
        version = int(saved.get(_FORMAT, 1))
        return migration.migrate_state(
            _strip_prefix(saved), version, self.has_custom_preconditioner()
        )


def _strip_prefix(arrays: Arrays) -> Arrays:
    return {k.removeprefix(_PREFIX): v for k, v in arrays.items() if k.startswith(_PREFIX)}


def refuse_keras_options(optimizer: str, options: dict[str, Any]) -> None:
    for name in options.keys() & _MINI_BATCH_OPTIONS.keys():
        raise ValueError(
            f"{optimizer} cannot honour `{name}`: {_MINI_BATCH_OPTIONS[name]}. "
            f"Received: {name}={options[name]!r}"
        )


def run_fallback_search(
    point: Point, state: State, predicted_decrease: float | None = None
) -> Step:
    """After a failed search, return a step to a lower point, or one with a stop reason.

    Args:
        predicted_decrease: The remaining decrease predicted by the optimizer's local model, if
            that model is also valid at non-differentiable points.
    """
    search = FallbackSearch(point)
    lower = search.search()
    if lower is None:
        return Step(search.point, stop_reason=diagnose_stop(search, predicted_decrease))
    state.set_record(Scales(search.scales))
    return Step(lower, step_size=1.0)


def compute_gradient_norm(point: Point) -> float:
    return point.space.compute_norm(point.free_gradient)


def report_non_finite(point: Point, norm: float) -> Step:
    return Step(point, stop_reason=f"non-finite: {locate_non_finite(point)}", gradient_norm=norm)
