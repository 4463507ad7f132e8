"""One step of the stochastic method, as pure functions of its state and one batch.

    p = σ / Σ s G·P⁻¹G                     Polyak's step (Loizou et al., arXiv:2002.10542)
    η = a · min(0.2 (p / 0.03)^⅛, 0.6, 8 p min(1, t / 20))
    θ ← each matrix's `MatrixStep` at the rate η
    θ̄ ← θ̄ + w (θ − θ̄)                      Polyak-Ruppert averaging of the tail

σ is the standard deviation of one example's loss. It replaces the loss in Polyak's step, so that
a constant added to the loss changes nothing. The schedule sets a and w.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.curvature.blocks.block import Tensor, Tensors, dot_matrices, update_mean
from keras_cg.curvature.blocks.preconditioner import BlockPreconditioner, merge_states
from keras_cg.data.subset import Chunk
from keras_cg.network.network import ModelState
from keras_cg.objective.objective import Objective
from keras_cg.optimizers.stochastic.matrix_step import MatrixStep
from keras_cg.optimizers.stochastic.schedule import Rates
from keras_cg.optimizers.stochastic.tuning import Tuning


class Summary(NamedTuple):
    """Per-round scalars copied to the host. The state holds them under the same names."""

    loss: Any  # The mean over the round's batches.
    decrease: Any  # The mean of the steps' first-order decreases.
    gradient_norm: Any  # Of the latest step.
    rate: Any  # Of the latest step.
    spread: Any  # σ


_OTHER_SCALARS = ("previous_loss", "mean_norm", "mean_descent", "unit")


class StochasticStep:
    """The functions to compile. `state` is a flat dict of tensors in the objective's dtype.

    `running` lists the non-trainable variables that a forward pass updates. `sums` lists a batch's
    sums over examples: of the loss, of each block's gradient, and of each new value of `running`.

    Args:
        clip: The user's gradient clipping, on one tensor for each variable.
    """

    def __init__(
        self,
        objective: Objective,
        matrices: list[MatrixStep],
        has_l2: bool,
        clip: Callable[[list[Tensor]], list[Tensor]] | None,
        tuning: Tuning,
    ) -> None:
        self._objective, self._matrices, self._clip = objective, matrices, clip
        (self._term,), self._tuning = objective.terms, tuning
        self._is_penalized = has_l2 or objective.penalty.has_regularizers
        # A mean over n positions varies less than one position's loss, by 1 to √n times.
        positions = float(np.max(self._term.head_sizes, initial=1))
        self._element_factor = min(positions**0.25, tuning.max_element_factor)
        self.blocks = BlockPreconditioner([matrix.block for matrix in matrices])
        running_shapes = [
            tuple(objective.non_trainable[i].shape) for i in self._term.traits.changing
        ]
        self.sum_shapes = [(), *(matrix.block.shape for matrix in matrices), *running_shapes]
        self.weight_names = [f"{index}_weights" for index in range(len(matrices))]
        averages = (f"{index}_average" for index in range(len(matrices)))
        self.summary_names = [*self.weight_names, *averages, *Summary._fields]

    def create_state(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        dtype = self._objective.dtype
        stacks = self.stack_vector(theta)
        state = merge_states(map(MatrixStep.create_state, self._matrices, stacks))
        state |= dict.fromkeys((*Summary._fields, *_OTHER_SCALARS), np.zeros(()))
        return {name: array.astype(dtype, copy=False) for name, array in state.items()}

    def stack_vector(self, vector: np.ndarray) -> list[np.ndarray]:
        """One array for each block, from a flat vector on the host."""
        vector = vector.astype(self._objective.dtype, copy=False)
        return self.blocks.stack([vector[span] for span in self._objective.layout.slices], np)

    def compute_sums(
        self, weights: list[Tensor], running: list[Tensor], model_state: ModelState, chunk: Chunk
    ) -> list[Tensor]:
        network, changing = self._term.network, self._term.traits.changing
        current = dict(enumerate(model_state.non_trainable))
        current |= zip(changing, running, strict=True)

        def compute_loss(*parameters: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            state = model_state._replace(theta=list(parameters), non_trainable=[*current.values()])
            with network.first_order(), network.forward(state, chunk) as run:
                loss = network.compute_loss(run, state, chunk)
                return [loss], [
                    run.scope.get_current_value(network.non_trainable[i]) for i in changing
                ]

        (loss,), pullback, updated = backend.vjp(compute_loss, self.blocks.unstack(weights))
        gradients = self.blocks.stack(pullback([ops.ones_like(loss)]))
        row_count = network.count_rows(chunk)
        return [loss, *gradients, *(ops.cast(x, network.dtype) * row_count for x in updated)]

    def update(
        self,
        state: Tensors,
        running: list[Tensor],
        sums: list[Tensor],
        rate_vector: Tensor,
        loss_scale: Tensor,
    ) -> tuple[Tensors, list[Tensor]]:
        """The entries of `state` that change, and the new `running`."""
        rates, count = Rates(*ops.unstack(rate_vector)), len(self._matrices)
        loss, gradients, changes = self._prepare_gradients(
            state, sums[0], sums[1 : count + 1], rates, loss_scale
        )
        matrix_states = [matrix_state for _, matrix_state in self.blocks.iterate_blocks(state)]
        proposals = [
            matrix.propose(matrix_state, gradient, rates)
            for matrix, matrix_state, gradient in zip(
                self._matrices, matrix_states, gradients, strict=True
            )
        ]
        descent = sum(proposal.compute_descent() for proposal in proposals) / changes["unit"]
        changes |= self._choose_rate(state, loss, descent, rates)
        changes |= merge_states(
            matrix.apply(matrix_state, proposal, changes["rate"], rates)
            for matrix, matrix_state, proposal in zip(
                self._matrices, matrix_states, proposals, strict=True
            )
        )
        weights = self._project([changes[name] for name in self.weight_names])
        changes |= merge_states(
            {"weights": new, "average": update_mean(matrix_state["average"], new, rates.average)}
            for matrix_state, new in zip(matrix_states, weights, strict=True)
        )
        changes |= self._update_factors(state, [p.direction.rotated for p in proposals], rates)
        return changes, self._update_running(running, sums[count + 1 :], rates)

    def update_bases(self, state: Tensors) -> tuple[Tensors, list[Tensor]]:
        on_host = self._objective.replicas.profile.uses_host_blas
        with backend.full_precision_matmuls():  # Rounded products would drift from orthogonality.
            return self.blocks.update_bases(state, lambda x: backend.eigh(x, on_host)), []

    def summarize(self, state: Tensors, average_weight: Tensor) -> tuple[list[Tensor], Tensor]:
        """The values for the model's variables, and the `Summary` followed by their checksum."""
        stacks = self._project(
            [
                update_mean(matrix_state["weights"], matrix_state["average"], average_weight)
                for _, matrix_state in self.blocks.iterate_blocks(state)
            ]
        )
        values = self._objective.layout.to_variable_values(self.blocks.unstack(stacks))
        checksum = sum(ops.sum(stack) for stack in stacks)
        return values, ops.stack([*(state[name] for name in Summary._fields), checksum])

    def _prepare_gradients(
        self,
        state: Tensors,
        loss_sum: Tensor,
        gradient_sums: list[Tensor],
        rates: Rates,
        loss_scale: Tensor,
    ) -> tuple[Tensor, list[Tensor], Tensors]:
        """The batch's objective, its clipped gradient times `unit`, and the changed scalars."""
        factor, gradients = rates.inverse_size / loss_scale, gradient_sums
        loss = loss_sum * factor
        if self._is_penalized or self._clip:
            gradients, factor = [gradient * factor for gradient in gradients], 1.0
        if self._is_penalized:
            penalty, pulls = self._differentiate_penalty(state, rates.l2)
            loss, gradients = loss + penalty, list(map(ops.add, gradients, pulls))
        if self._clip:
            gradients = self.blocks.stack(self._clip(self.blocks.unstack(gradients)))

        # Squared gradients are kept in range by a power of two, which changes no rounding.
        exponent = ops.round(ops.log2(ops.where(loss == 0, 1, ops.abs(loss))))
        unit = ops.where(state["unit"] == 0, 2**-exponent, state["unit"])
        gradients = [gradient * (factor * unit) for gradient in gradients]
        norm = ops.sqrt(ops.sum(ops.concatenate([dot_matrices(g, g) for g in gradients])))
        # One spike would dominate the running means for many steps.
        limit = self._tuning.max_gradient_ratio * state["mean_norm"]
        clipped_norm = ops.where(limit > 0, ops.minimum(norm, limit), norm)
        factor = ops.divide_no_nan(clipped_norm, norm)
        changes = {
            "unit": unit,
            "gradient_norm": norm / unit,
            "mean_norm": update_mean(state["mean_norm"], clipped_norm, rates.scalars),
        }
        return loss, [gradient * factor for gradient in gradients], changes

    def _differentiate_penalty(self, state: Tensors, l2: Tensor) -> tuple[Tensor, list[Tensor]]:
        parameters = self.blocks.unstack([state[name] for name in self.weight_names])
        theta = ops.concatenate([ops.reshape(part, (-1,)) for part in parameters])
        value, gradient = self._objective.penalty.trace_value_and_gradient(theta, l2)
        return value, self.blocks.stack(self._objective.layout.split_parameters(gradient))

    def _choose_rate(self, state: Tensors, loss: Tensor, descent: Tensor, rates: Rates) -> Tensors:
        tuning = self._tuning
        # For normal batch means, E|difference| = 2σ / √(π · batch size).
        deviation = ops.abs(loss - state["previous_loss"]) * (math.sqrt(math.pi) / 2)
        spread = deviation * ops.rsqrt(rates.inverse_size)
        spread = update_mean(state["spread"], spread, rates.spread)
        mean_descent = update_mean(state["mean_descent"], descent, rates.scalars)
        polyak = ops.divide_no_nan(
            self._element_factor * spread, ops.maximum(mean_descent, descent / 2)
        )
        rate = tuning.rate * (polyak / tuning.reference_polyak) ** tuning.polyak_power
        rate = ops.minimum(rate, ops.minimum(rates.polyak_multiple * polyak, tuning.max_rate))
        rate = rates.scale * ops.maximum(rate, rates.min_rate)
        return {
            "loss": update_mean(state["loss"], loss, rates.round),
            "decrease": update_mean(state["decrease"], rate * descent, rates.round),
            "rate": rate,
            "spread": spread,
            "previous_loss": loss,
            "mean_descent": mean_descent,
        }

    def _project(self, stacks: list[Tensor]) -> list[Tensor]:
        """Apply the variables' constraints."""
        if not self._objective.constraints.active:
            return stacks
        layout = self._objective.layout
        values = layout.to_variable_values(self.blocks.unstack(stacks))
        pairs = zip(layout.variables, values, strict=True)
        values = [v.constraint(value) if v.constraint else value for v, value in pairs]
        return self.blocks.stack(layout.from_variable_values(values))

    def _update_factors(self, state: Tensors, rotated: Sequence[Tensor], rates: Rates) -> Tensors:
        factors = {name: tensor for name, tensor in state.items() if "_factor" in name}
        if not factors:
            return {}
        return ops.cond(
            rates.factors > 0,
            lambda: self.blocks.update_factors(factors, rotated, rates.factors),
            lambda: factors,
        )

    def _update_running(
        self, running: list[Tensor], sums: list[Tensor], rates: Rates
    ) -> list[Tensor]:
        """Batch statistics are averaged like the weights. Other variables take the new value."""
        term, results = self._term, []
        for index, old, total in zip(term.traits.changing, running, sums, strict=True):
            new = total * rates.inverse_size
            if index in term.network.moving_statistics:
                new = update_mean(ops.cast(old, term.dtype), new, rates.average)
            elif not keras.backend.is_float_dtype(old.dtype):
                new = ops.round(new)
            results.append(ops.cast(new, old.dtype))
        return results
