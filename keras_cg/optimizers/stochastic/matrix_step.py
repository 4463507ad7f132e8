"""The update of one stack of weight matrices, each written as W = diag(a) D diag(b).

With G the gradient in D, P the block's preconditioner and η the rate:

    U = P⁻¹ (G with Nesterov momentum), orthogonalised for a hidden kernel
    U ← U (0.25 / rms U)^0.6
    D ← D − η s U,    s = rms D, or a lower bound for weights that start near zero
    D ← D / √k        if a hidden kernel's norm grew by the factor k

The logarithms of the gains a and b take Adam's steps. The gains and the radial brake follow
arXiv:2606.25971.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_cg.curvature.blocks.block import (
    Block,
    Direction,
    Tensor,
    Tensors,
    dot_matrices,
    orthogonalize,
    update_mean,
)
from keras_cg.optimizers.stochastic.schedule import Rates
from keras_cg.optimizers.stochastic.tuning import Tuning


class Role(enum.Enum):
    HIDDEN = enum.auto()  # Gains, the radial brake, and orthogonalisation if it is affordable.
    OUTPUT = enum.auto()  # Gains.
    TABLE = enum.auto()  # An embedding table. Gains, unless few of its rows have a gradient.
    INPUT_TABLE = enum.auto()  # One whose entries must grow to about 1 to drive the next layer.
    VECTOR = enum.auto()
    PLAIN = enum.auto()  # A constrained matrix, or all the weights under a custom preconditioner.


class Proposal(NamedTuple):
    """The part of a step that does not depend on η."""

    direction: Direction
    core: Tensor  # D
    gains: Tensor  # The outer product of a and b, or 1.
    gain_gradient: Tensor
    core_norm: Tensor  # ‖D‖
    scale: Tensor  # s

    def compute_descent(self) -> Tensor:
        """Σ s G·P⁻¹G: the batch loss's decrease for η = 1, to first order."""
        return ops.sum(self.scale * self.direction.descent)


@dataclasses.dataclass
class MatrixStep:
    """Pure functions of one block's state.

    Attributes:
        decay: The weight decay of each row, or None.
    """

    block: Block
    role: Role
    tuning: Tuning
    is_orthogonalized: bool = False
    decay: np.ndarray | None = None

    def __post_init__(self) -> None:
        _, self._rows, columns = self.block.shape
        self._has_gains = self.block.has_momentum and self.role not in (Role.VECTOR, Role.PLAIN)
        self._root_size = math.sqrt(self._rows * columns)
        self._min_norm = self.tuning.min_matrix_norm * math.sqrt(min(self._rows, columns))
        if self.role is Role.TABLE:
            self._min_norm = self.tuning.min_row_norm * math.sqrt(self._rows)
        elif self.role in (Role.INPUT_TABLE, Role.VECTOR):
            self._min_norm = self._root_size

    def create_state(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        state = self.block.create_state() | {"weights": weights, "average": weights}
        if self.block.has_momentum:
            state["momentum"] = np.zeros(self.block.rotated_shape, weights.dtype)
        if self._has_gains:
            zeros = np.zeros((len(weights), sum(self.block.shape[1:])), weights.dtype)
            state |= dict.fromkeys(("log_gains", "gain_momentum", "gain_squares"), zeros)
        return state

    def propose(self, state: Tensors, gradient: Tensor, rates: Rates) -> Proposal:
        core, gains, gain_gradient = state["weights"], 1.0, None
        if self._has_gains:
            products = gradient * core
            gain_gradient = ops.concatenate([ops.sum(products, 2), ops.sum(products, 1)], axis=1)
            gains = self._expand_gains(state["log_gains"])
            core, gradient = core / gains, gradient * gains
        direction = self.block.precondition(state, gradient, rates.squares, self.tuning.momentum)
        core_norm = ops.maximum(ops.sqrt(dot_matrices(core, core)), self._min_norm)
        unit = self.tuning.vector_scale if self.role is Role.VECTOR else 1.0
        scale = core_norm * (unit / self._root_size)
        return Proposal(direction, core, gains, gain_gradient, core_norm, scale)

    def apply(self, state: Tensors, proposal: Proposal, rate: Tensor, rates: Rates) -> Tensors:
        """The entries of the state that change, except the average."""
        tuning, update, step = self.tuning, proposal.direction.update, rate * proposal.scale
        changes, core = dict(proposal.direction.changes), proposal.core
        if self.decay is not None:
            core = core * (1 - ops.minimum(step * self.decay, 1))
        if self.is_orthogonalized:
            update = orthogonalize(update)
        if self.role is not Role.VECTOR:
            rms = ops.sqrt(dot_matrices(update, update)) / self._root_size + 1e-12
            step = step * (tuning.update_rms / rms) ** tuning.normalization_power
        core = core - step * update
        if self.role is Role.HIDDEN:
            growth = ops.sqrt(dot_matrices(core, core)) / proposal.core_norm
            core = core * ops.rsqrt(ops.maximum(growth, 1))
        if self._has_gains:
            changes |= self._update_gains(state, proposal.gain_gradient, rate, rates)
            core = core * self._expand_gains(changes["log_gains"])
        return changes | {"weights": core}

    def _update_gains(
        self, state: Tensors, gradient: Tensor, rate: Tensor, rates: Rates
    ) -> Tensors:
        momentum = update_mean(state["gain_momentum"], gradient, rates.gain_momentum)
        squares = update_mean(state["gain_squares"], gradient * gradient, rates.gain_squares)
        root = ops.sqrt(squares)
        root = root + (1e-3 * ops.mean(root, axis=1, keepdims=True) + 1e-30)
        log_gains = state["log_gains"] - (self.tuning.gain_rate * rate) * (momentum / root)
        log_gains = ops.clip(log_gains, -8, 8)  # Keeps D and its gradient in float32's range.
        return {"log_gains": log_gains, "gain_momentum": momentum, "gain_squares": squares}

    def _expand_gains(self, log_gains: Tensor) -> Tensor:
        gains = ops.exp(log_gains)
        return gains[:, : self._rows, None] * gains[:, None, self._rows :]
