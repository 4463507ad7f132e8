"""The stochastic method on one objective, from one epoch to the next."""

import math
import weakref
from collections.abc import Hashable

from keras_cg.data.batches import SegmentLoader
from keras_cg.data.examples import Examples
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from keras_cg.optimizers.full_batch import FullBatchOptimizer
from keras_cg.optimizers.state import State
from keras_cg.optimizers.stochastic.epoch import Epoch, Horizon
from keras_cg.optimizers.stochastic.iterate import IterateState
from keras_cg.optimizers.stochastic.program import Options, Program
from keras_cg.optimizers.stochastic.sample import compute_sampling_error, select_sample
from keras_cg.optimizers.stochastic.schedule import BatchSizes, Schedule
from keras_cg.optimizers.stochastic.tuning import Tuning


class StochasticPhase:
    """It holds only what is compiled. All that a resumed run needs is in the optimizer's state."""

    def __init__(self, objective: Objective, tuning: Tuning) -> None:
        self.objective, self._tuning = objective, tuning
        self._loader = SegmentLoader(objective.replicas)
        self._programs: dict[Hashable, Program] = {}
        self._seen_examples = weakref.WeakSet[Examples]()
        self._is_fitting = False

    def is_over(self, state: State, sizes: BatchSizes) -> bool:
        """Whether Newton-CG on all the data is due."""
        schedule = state.copy().get_record(Schedule)
        size = schedule.get_batch_size(sizes, self._tuning)
        return size > sizes.handover and not schedule.lacks_curvature

    def start_epoch(
        self,
        optimizer: FullBatchOptimizer,
        sizes: BatchSizes,
        options: Options,
        horizon: Horizon,
    ) -> Epoch | None:
        """The next epoch, or None if the phase is over."""
        objective = self.objective
        examples = objective.terms[0].readable_examples
        state, is_known = optimizer.copy_state(objective), examples in self._seen_examples
        self._seen_examples.add(examples)
        is_stream = self._is_fitting or horizon.epoch_size != objective.size
        if not is_known and self._has_loss_risen(state, is_stream):
            lacks_curvature = state.get_record(Schedule).lacks_curvature
            state.set_record(Schedule(lacks_curvature=lacks_curvature))
            state.reset_record(IterateState)
        self._is_fitting = True
        is_over = self.is_over(state, sizes)
        if is_over:
            state.reset_record(IterateState)
        elif optimizer.update_objective(objective, state):
            is_known = False
        optimizer.commit(objective, state)
        if is_over:
            return None
        key = sizes.first, options.key, objective.layout.scaling_key
        if key not in self._programs:
            self._programs[key] = Program(objective, sizes.first, options, self._tuning)
        program, tuning = self._programs[key], self._tuning
        return Epoch(optimizer, objective, program, self._loader, sizes, horizon, is_known, tuning)

    def release(self) -> None:
        """`fit` has ended."""
        self._is_fitting = False

    def _has_loss_risen(self, state: State, is_stream: bool) -> bool:
        """Whether the data or the weights are new, so that annealing must start over."""
        schedule = state.get_record(Schedule)
        if schedule.value is None or not schedule.loss_spread:
            return False
        sample = select_sample(Point.at(self.objective, seed=state.run.seed % 2**30))
        population = math.inf if is_stream else self.objective.size
        noise = math.sqrt(2) * compute_sampling_error(schedule, sample.size, population)
        # The epochs of a stream differ anyway.
        tolerance = schedule.loss_spread / (2 if is_stream else 50)
        return sample.value > schedule.value + tolerance + 3 * noise
