"""A round: several steps on the device, after which the host reads one vector of scalars."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.curvature.blocks.block import Tensor, Tensors
from keras_cg.data.batches import Batch, EpochBatches
from keras_cg.data.subset import Chunk, prefetch
from keras_cg.network.network import ModelState
from keras_cg.objective.objective import Objective
from keras_cg.optimizers.state import State
from keras_cg.optimizers.stochastic.costs import Costs
from keras_cg.optimizers.stochastic.fusion import FusedFunction
from keras_cg.optimizers.stochastic.iterate import IterateState
from keras_cg.optimizers.stochastic.schedule import Schedule
from keras_cg.optimizers.stochastic.step import StochasticStep
from keras_cg.optimizers.stochastic.tuning import Tuning

_MIN_CHUNK_SIZE = 32  # Batch statistics are not split finer than this between replicas.


class Round(NamedTuple):
    """`step_count` steps, each on `multiple` consecutive base batches, from base batch `start`."""

    batches: EpochBatches
    start: int
    step_count: int
    multiple: int

    def get_rows(self, step: int) -> np.ndarray:
        return self.batches.get_rows(self.start + step * self.multiple, self.multiple)


class RoundResult(NamedTuple):
    running: list[Tensor]
    values: list[Tensor]  # For the model's trainable variables.
    scalars: Tensor  # See `StochasticStep.summarize`.


class ChunkedRounds:
    """One compiled call for each chunk's gradient, a sum over replicas, and one for the update.

    It serves any data, replicas and workers. A larger batch is more chunks of the same size.

    Attributes:
        is_fused: Whether the gradient runs under XLA, although the objective does not.
    """

    is_fused = False

    def __init__(self, objective: Objective, step: StochasticStep, tuning: Tuning) -> None:
        self._step, self._tuning = step, tuning
        (self._term,), self._example_cost = objective.terms, Costs.from_objective(objective).example
        mode = objective.mode
        if mode == "xla" and not objective.replicas.profile.scans_steps:
            mode = "graph"  # On a CPU, XLA takes seconds to compile the update and gains little.
        self._compute_sums = backend.Compiled(step.compute_sums, objective.mode, False)
        self._compute_fused_sums = FusedFunction(step.compute_sums, self._compute_sums)
        self._update = backend.InPlace(step.update, mode)
        self._summarize = backend.Compiled(step.summarize, mode)

    def run(
        self, state: State, plan: Round, model_state: ModelState, rates: np.ndarray
    ) -> RoundResult:
        """Take the steps. `rates` has a row for each."""
        term, record = self._term, state.get_record(IterateState)
        model_states = term.passes.put(model_state)
        local = model_states[term.replicas.local[0]]
        running = [local.non_trainable[index] for index in term.traits.changing]
        for batch, row in zip(self._read_batches(plan), self._put(list(rates)), strict=True):
            sums = self._sum_chunks(state, running, model_states, batch)
            with term.replicas.use_first_device():
                record.tensors, running = self._update(
                    record.tensors, running, sums, row, local.loss_scale
                )
            del sums  # Freed before the next gradient is allocated.
        return RoundResult(running, *self.summarize(state))

    def summarize(self, state: State) -> tuple[list[Tensor], Tensor]:
        """See `StochasticStep.summarize`."""
        tensors = state.get_record(IterateState).tensors
        inputs = {name: tensors[name] for name in self._step.summary_names}
        with self._term.replicas.use_first_device():
            return self._summarize(*self._put((inputs, self._get_average_weight(state))))

    def _get_average_weight(self, state: State) -> np.ndarray:
        return np.array(state.get_record(Schedule).average_weight, self._term.dtype)

    def _sum_chunks(
        self, state: State, running: list[Tensor], model_states: dict[int, Any], batch: Batch
    ) -> list[Tensor]:
        term, tensors = self._term, state.get_record(IterateState).tensors
        compute_sums = self._compute_fused_sums if self.is_fused else self._compute_sums
        copies = term.passes.put(([tensors[name] for name in self._step.weight_names], running))
        return term.passes.sum_lists(
            batch,
            lambda at, chunk: compute_sums(*copies[at.replica], model_states[at.replica], chunk),
            self._step.sum_shapes,
            term.dtype,
            paired=term.has_small_chunks,
        )

    def _read_batches(self, plan: Round) -> Iterator[Batch]:
        term, examples = self._term, plan.batches.examples
        chunk_size = self._choose_chunk_size(plan.batches.batch_size, plan.multiple)

        def read(step: int) -> Batch:
            first_index = step * plan.multiple * plan.batches.batch_size
            return Batch(examples, plan.get_rows(step), chunk_size, first_index, term.replicas)

        return prefetch(read, list(range(plan.step_count)))

    def _choose_chunk_size(self, base_size: int, multiple: int) -> int:
        term, tuning = self._term, self._tuning
        if term.traits.couples_examples:
            return base_size
        size, profile = base_size, term.replicas.profile
        is_small = 2 * tuning.min_batch_size <= size <= tuning.max_paired_batch_size
        # A batch size that the user chose is also the size for batch statistics.
        is_splittable = not (term.traits.changing and size == term.examples.chunk_size)
        if size * self._example_cost < profile.step_overhead / 2:
            size *= multiple  # The gradient costs less than a call, so a step takes only one.
        elif profile.pairs_chunks and is_small and is_splittable:
            size = math.ceil(size / 2)
        size = term.chunk_size if multiple >= 8 else min(size, term.chunk_size)
        share = math.ceil(base_size * multiple / term.replicas.count)
        return min(size, max(share, _MIN_CHUNK_SIZE) if term.depends_on_chunks else share)

    def _put(self, arrays: Any) -> Any:
        return self._term.replicas.put(arrays, self._term.replicas.local[0])


class ScannedRounds(ChunkedRounds):
    """A whole round in one compiled call, on one device.

    The loops' lengths are arguments, so one program serves every round and batch size. It reads a
    segment of stacked base batches, whose shape does not depend on the number of examples.
    """

    def __init__(self, objective: Objective, step: StochasticStep, tuning: Tuning) -> None:
        super().__init__(objective, step, tuning)
        self._run_round = backend.InPlace(self._trace_round, objective.mode)

    def run(
        self, state: State, plan: Round, model_state: ModelState, rates: np.ndarray
    ) -> RoundResult:
        batches = plan.batches
        if not batches.is_stackable or plan.multiple > batches.segment_size:
            return super().run(state, plan, model_state, rates)
        index, offset = divmod(plan.start, batches.segment_size)
        counts = np.array([offset, plan.step_count, plan.multiple], "int32")
        rates = np.resize(rates, (self._tuning.max_round_steps, rates.shape[1]))
        arguments = self._put((model_state, counts, rates, self._get_average_weight(state)))
        record, segment = state.get_record(IterateState), batches.load_segment(index)
        record.tensors, outputs = self._run_round(record.tensors, segment, *arguments)
        return RoundResult(*outputs)

    def _trace_round(
        self,
        state: Tensors,
        segment: tuple[Any, ...],
        model_state: ModelState,
        counts: Tensor,
        rates: Tensor,
        average_weight: Tensor,
    ) -> tuple[Tensors, tuple[Any, ...]]:
        step, dtype = self._step, self._term.dtype
        offset, step_count, multiple = ops.unstack(counts)

        def take_step(step_index: Tensor, carry: Any) -> Any:
            state, running = carry

            def add_batch(index: Tensor, totals: list[Tensor]) -> list[Tensor]:
                index = offset + step_index * multiple + index
                *data, rows = keras.tree.map_structure(
                    lambda stacked: stacked[index], segment, none_is_leaf=False
                )
                chunk = Chunk(data[0], data[1], data[2], index, rows)
                weights = [state[name] for name in step.weight_names]
                sums = step.compute_sums(weights, running, model_state, chunk)
                return [total + part for total, part in zip(totals, sums, strict=True)]

            zeros = [ops.zeros(shape, dtype) for shape in step.sum_shapes]
            sums = ops.fori_loop(ops.zeros_like(multiple), multiple, add_batch, zeros)
            changes, running = step.update(
                state, running, sums, rates[step_index], model_state.loss_scale
            )
            return state | changes, running

        running = [model_state.non_trainable[index] for index in self._term.traits.changing]
        start = ops.zeros_like(step_count)
        state, running = ops.fori_loop(start, step_count, take_step, (state, running))
        return state, (running, *step.summarize(state, average_weight))


class HostPreconditionedRounds(ChunkedRounds):
    """Steps along a direction that a user's preconditioner computes on the host.

    Args:
        compute_direction: From the state, θ and a batch's rows to their loss and a direction.
    """

    def __init__(
        self,
        objective: Objective,
        step: StochasticStep,
        tuning: Tuning,
        compute_direction: Callable[[State, np.ndarray, np.ndarray], tuple[float, np.ndarray]],
    ) -> None:
        super().__init__(objective, step, tuning)
        self._compute_direction = compute_direction

    def _sum_chunks(
        self, state: State, running: list[Tensor], model_states: dict[int, Any], batch: Batch
    ) -> list[Tensor]:
        term, (name,) = self._term, self._step.weight_names
        theta = np.ravel(state.get_record(IterateState).tensors[name])
        loss, direction = self._compute_direction(state, theta, batch.rows)
        scale = len(batch.rows) * float(model_states[term.replicas.local[0]].loss_scale)
        sums = [np.array(scale * loss, term.dtype), *self._step.stack_vector(scale * direction)]
        others = super()._sum_chunks(state, running, model_states, batch)[2:] if running else []
        return [*self._put(sums), *others]


def can_scan(objective: Objective, batch_size: int) -> bool:
    """Whether a round can be one compiled loop that is at least as fast as separate calls."""
    (term,), replicas = objective.terms, objective.replicas
    is_xla = objective.mode == "xla" or (objective.mode == "graph" and backend.ALWAYS_USES_XLA)
    is_fast = replicas.profile.scans_steps or (
        backend.ALWAYS_USES_XLA and not term.has_convolutions
    )
    return is_xla and is_fast and replicas.count == 1 and batch_size <= term.chunk_size
