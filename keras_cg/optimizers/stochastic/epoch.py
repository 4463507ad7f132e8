"""One epoch of the stochastic method, and the weights that the model gets from it.

After each round the model takes the averaged weights, if they are finite. At the end the objective
is evaluated on a fixed sample, and an epoch that clearly raised it is rolled back.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_cg import notices
from keras_cg.backend import backend, optimizer_options
from keras_cg.data.batches import EpochBatches, SegmentLoader
from keras_cg.numerics.threads import use_one_thread
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from keras_cg.optimizers.full_batch import (
    STEP_LOGS,
    FullBatchOptimizer,
    Step,
    compute_gradient_norm,
    report_non_finite,
)
from keras_cg.optimizers.state import State
from keras_cg.optimizers.stochastic import fusion
from keras_cg.optimizers.stochastic.iterate import IterateState
from keras_cg.optimizers.stochastic.program import Program
from keras_cg.optimizers.stochastic.rounds import Round
from keras_cg.optimizers.stochastic.sample import compute_sampling_error, select_sample
from keras_cg.optimizers.stochastic.schedule import BatchSizes, Schedule
from keras_cg.optimizers.stochastic.step import Summary
from keras_cg.optimizers.stochastic.tuning import Tuning

_ADAM_RATE_BOUND = 0.02  # A first learning rate below this was probably meant for Adam.


class Horizon(NamedTuple):
    """What `fit` knows of the training that remains."""

    remaining_epochs: int  # This one included.
    epoch_size: int | None  # The examples in this epoch. None for a stream of unknown length.


class Epoch:
    """Each round is all or nothing: it works on a copy of the optimizer's state.

    Args:
        is_known: Whether the schedule's value is of these examples and this penalty.

    Attributes:
        batch_count: The base batches that have been used so far.
    """

    def __init__(
        self,
        optimizer: FullBatchOptimizer,
        objective: Objective,
        program: Program,
        loader: SegmentLoader,
        sizes: BatchSizes,
        horizon: Horizon,
        is_known: bool,
        tuning: Tuning,
    ) -> None:
        self._optimizer, self._objective, self._program = optimizer, objective, program
        self._loader, self._horizon, self._tuning = loader, horizon, tuning
        self.sizes, self._is_known = sizes, is_known
        (self._term,) = objective.terms
        self._start = Point.at(objective)
        self.batch_count = self._step_count = self._size = 0
        self._used_size = self._loss_sum = self._predicted_decrease = 0.0
        self._latest = Summary(math.nan, 0.0, 0.0, 0.0, 0.0)
        self._is_stuck = self._has_failed = self._has_window_failed = False

    def plan_rounds(self, max_steps: int | None = None) -> Iterator[Round]:
        """One pass over the objective's present examples."""
        optimizer, sizes = self._optimizer, self.sizes
        random = optimizer.state.create_rng("batches")
        batches = EpochBatches(self._term.readable_examples, sizes.first, random, self._loader)
        self._size, self._has_window_failed = self._size + self._objective.size, False
        fusion_start, is_checked = self._find_fusion_start(), self._is_known
        start, segment_size = 0, batches.segment_size
        while start < len(batches) and not self._is_stuck:
            schedule = optimizer.state.get_record(Schedule)
            self._program.rounds.is_fused = schedule.examples >= fusion_start
            if self._program.rounds.is_fused and not is_checked:
                fusion.check_extreme_rows(Point.at(self._objective))
                is_checked = True
            size = min(schedule.get_batch_size(sizes, self._tuning), sizes.maximum)
            # A step or a round does not cross a segment's end, unless it takes whole segments.
            multiple = math.gcd(start, 2 ** int(math.log2(size // sizes.first)))
            limits = (
                self._program.round_steps,
                min(max_steps or self._program.round_steps, max(1, schedule.steps_since_reset)),
                max(1, (segment_size - start % segment_size) // multiple),
                math.ceil((len(batches) - start) / multiple),
            )
            yield Round(batches, start, min(limits), multiple)
            start += min(limits) * multiple

    def is_blocked(self) -> bool:
        """Whether the objective is not finite on the present examples, at the model's weights."""
        return self._has_window_failed and not Point.at(self._objective).is_finite()

    def run_round(self, plan: Round) -> dict[str, float]:
        """Take the round's steps. The logs have the mean loss of the epoch's batches so far."""
        optimizer, objective, term = self._optimizer, self._objective, self._term
        state = self._copy_state()
        schedule = state.get_record(Schedule)
        # The steps overwrite these tensors. If the round fails, they restart from the model.
        optimizer.state.reset_record(IterateState)
        seed = int(state.create_rng("layers").integers(2**30))
        scale = schedule.loss_scale if term.is_half else 1.0
        with objective.replicas.use_first_device():
            non_trainable = list(map(backend.read_variable, objective.non_trainable))
        model_state = term.create_state(np.zeros(0), non_trainable, seed, term.head_sizes, scale)
        is_first_step = not schedule.steps_since_restart
        with use_one_thread(), np.errstate(all="ignore"):
            rates = self._advance_schedule(state, plan)
            result = self._program.rounds.run(state, plan, model_state, rates)
            self._refresh_bases(state)
            *scalars, checksum = backend.to_numpy(result.scalars).tolist()

        summary, updates = Summary(*scalars), list[tuple[Any, Any]]()
        if math.isfinite(sum(scalars) + checksum):
            running = (objective.non_trainable[index] for index in term.traits.changing)
            updates += zip(objective.layout.variables, result.values, strict=True)
            updates += zip(running, result.running, strict=True)
            self._latest, schedule.loss_spread = summary, summary.spread
            self._predicted_decrease += plan.step_count * summary.decrease
        else:
            is_start_finite = math.isfinite(summary.loss + summary.gradient_norm)
            state = self._roll_back(is_start_finite or not is_first_step)
            summary = summary._replace(loss=self._select_sample(state).value)
        state.run.steps += plan.step_count
        optimizer.commit(objective, state, updates=updates)
        self._program.iterate.mark_published()

        count = min(plan.step_count * plan.multiple, len(plan.batches) - plan.start)
        self._step_count, self.batch_count = (
            self._step_count + plan.step_count,
            self.batch_count + count,
        )
        self._used_size += count * plan.batches.mean_size
        self._loss_sum += count * summary.loss
        logs = dict.fromkeys(STEP_LOGS, 0.0) | self._get_step_logs()
        return {"loss": self._loss_sum / self.batch_count, **{k: float(v) for k, v in logs.items()}}

    def finish(self, is_complete: bool) -> Step:
        """Validate the epoch. `is_complete` is False if a callback stopped it."""
        optimizer, objective, state = self._optimizer, self._objective, self._copy_state()
        schedule, end = state.get_record(Schedule), self._select_sample(state)
        start = end.replace_weights(self._start.weight_vector)
        previous = schedule.value if self._is_known else None
        margin = 2 * compute_sampling_error(schedule, end.size, self._size)
        mean_loss = self._loss_sum / self.batch_count

        # Only a new value can roll an epoch back, because a callback may have changed the loss.
        is_lower = previous is not None and end.value < previous
        if self._is_usable(end) and (is_lower or not end.value > start.value + margin):
            if previous is not None and end.value > previous + margin:
                previous = None  # It is of another objective.
            optimizer.commit(objective, state, updates=end.compute_variable_updates())
        else:
            optimizer.commit(objective, state, start)
            if not self._is_usable(start):
                state.reset_record(IterateState)
                return report_non_finite(start, compute_gradient_norm(start))
            self._apply_edits(state)
            end, previous, mean_loss = start, start.value, schedule.mean_loss
        if is_complete:
            gain = math.inf if previous is None else previous - end.value
            schedule.end_epoch(gain, mean_loss, self._predicted_decrease, self._size, self._tuning)
        schedule.value = end.value
        return Step(end, **self._get_step_logs())

    def _find_fusion_start(self) -> float:
        """It depends on the whole run's length, so that a resumed run makes the same choice."""
        schedule, horizon = self._optimizer.state.copy().get_record(Schedule), self._horizon
        epoch_count = schedule.epochs + horizon.remaining_epochs
        count = epoch_count * (horizon.epoch_size or schedule.epoch_size or self._size)
        return fusion.find_fusion_start(self._objective, self.sizes.first, count, self._tuning)

    def _is_usable(self, point: Point) -> bool:
        return point.is_finite() if self._is_stuck else math.isfinite(point.value)

    def _select_sample(self, state: State) -> Point:
        """At the model's weights. After a failed round it has all examples, to find the cause."""
        point = Point.at(self._objective, seed=state.run.seed % 2**30)
        return point if self._has_failed else select_sample(point)

    def _copy_state(self) -> State:
        """The optimizer's state, with the iterate moved to any weights that a callback has set."""
        state = self._optimizer.copy_state(self._objective)
        schedule, record = state.get_record(Schedule), state.get_record(IterateState)
        is_migrated, iterate = bool(record.path), self._program.iterate
        if is_new := iterate.initialize(record):
            schedule.restart()
        if (is_migrated or not is_new) and iterate.may_be_edited() and self._apply_edits(state):
            schedule.steps_since_reset = -self._tuning.max_round_steps  # More edits may follow.
            self._start, self._is_known = Point.at(self._objective), False
        return state

    def _apply_edits(self, state: State) -> bool:
        expected, _ = self._program.rounds.summarize(state)
        return self._program.iterate.apply_edits(state.get_record(IterateState), expected)

    def _advance_schedule(self, state: State, plan: Round) -> np.ndarray:
        schedule, tuning = state.get_record(Schedule), self._tuning
        size, offsets = plan.multiple * plan.batches.mean_size, np.arange(plan.step_count)
        epoch_size = self._horizon.epoch_size or schedule.epoch_size or math.inf
        fraction = np.minimum(1, (self._used_size + size * (offsets + 1)) / epoch_size)
        progress = (schedule.epochs + fraction) / (schedule.epochs + self._horizon.remaining_epochs)
        cooldown = np.maximum(0, 1 - (1 - progress) / tuning.cooldown_fraction)
        ends = [state.run.steps + offset for offset in (0, plan.step_count - 1)]
        first, last = optimizer_options.get_learning_rates(self._optimizer, ends)
        multiplier = np.linspace(first, last, plan.step_count)
        if schedule.steps == 0 and 0 < multiplier[0] < _ADAM_RATE_BOUND:
            notices.announce_slower(
                f"steps of {multiplier[0]:.2g} times the automatic size",
                "`learning_rate` is a multiplier here, whose default is 1",
            )
        rates = schedule.plan_round(size, cooldown, multiplier, self._objective.penalty.l2, tuning)
        return rates.astype(self._objective.dtype)

    def _refresh_bases(self, state: State) -> None:
        schedule, record = state.get_record(Schedule), state.get_record(IterateState)
        if schedule.steps_since_restart >= schedule.next_refresh:
            with self._objective.replicas.use_first_device():
                record.tensors, _ = self._program.update_bases(record.tensors)
            schedule.plan_refresh(self._program.refresh_period)

    def _roll_back(self, was_start_finite: bool) -> State:
        """From a round that met a NaN or an infinity, back to the model's weights."""
        self._has_failed = self._has_window_failed = True
        state = self._optimizer.copy_state(self._objective)
        schedule = state.get_record(Schedule)
        if self._term.is_half and schedule.loss_scale > 2**-15:
            schedule.loss_scale /= 32
        elif was_start_finite:
            schedule.halve_rate()
        else:
            self._is_stuck = True
        schedule.restart()
        return state

    def _get_step_logs(self) -> dict[str, Any]:
        return {
            "step_size": self._latest.rate,
            "gradient_norm": self._latest.gradient_norm,
            "stochastic_steps": self._step_count,
        }
