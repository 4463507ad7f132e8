"""The blocks of `curvature.blocks` as the preconditioner of an ordinary Keras optimizer."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from keras_cg.curvature.blocks import registry
from keras_cg.curvature.blocks.block import Block, Group, Tensor, Tensors, orthogonalize
from keras_cg.curvature.blocks.preconditioner import BlockPreconditioner, merge_states
from keras_cg.numerics.beta import Parts

KINDS = ("diagonal", "kronecker")


@dataclasses.dataclass(frozen=True)
class Tuning:
    squares_decay: float = 0.99
    factors_decay: float = 0.95
    rotation_cost: int = 700  # The most multiplications for each weight.
    max_orthogonalized_width: int = 256
    refresh_period: int = 20  # Steps, to which a tenth of those so far is added.


TUNING = Tuning()


class Whitened(NamedTuple):
    """Vectors in coordinates where P = I, so that plain inner products are those of P's metric."""

    gradient: Parts
    previous_gradient: Parts
    previous_direction: Parts


class Metric:
    """The preconditioner P. Creating it adds its state to `optimizer`'s variables."""

    def __init__(self, kind: str, optimizer: Any, variables: Sequence[Any], dtype: str) -> None:
        self._optimizer, self._dtype = optimizer, dtype
        matrices, vectors = registry.group_variables(variables)
        blocks = [Block([group]) for group in matrices]
        if kind == "kronecker":
            budget = TUNING.rotation_cost * sum(math.prod(v.shape) for v in variables)
            rotated = registry.choose_blocks(variables, [[group] for group in matrices], budget)
            blocks = [
                diagonal if _is_large_table(diagonal.groups[0], variables) else block
                for diagonal, block in zip(blocks, rotated, strict=True)
            ]
        self._blocks = BlockPreconditioner(blocks + ([Block([vectors])] if vectors.indices else []))
        self._hidden_blocks = (
            _choose_hidden_blocks(matrices, variables) if kind == "kronecker" else []
        )
        self._state = {
            name: optimizer.add_variable(
                value.shape, partial(_initialize_constant, value), dtype, name=f"block{name}"
            )
            for name, value in self._blocks.create_state().items()
        }
        self._steps, self._next_refresh = (
            optimizer.add_variable((), "zeros", "int32", name=name)
            for name in ("block_steps", "block_next_refresh")
        )

    def apply(self, g: Parts, g0: Parts, d0: Parts) -> tuple[Parts, Whitened]:
        """Update P with g. Returns z = P⁻¹g, and the vectors for β."""
        state = {name: ops.convert_to_tensor(variable) for name, variable in self._state.items()}
        steps = ops.convert_to_tensor(self._steps) + 1

        def weigh(decay: float) -> Tensor:
            return ops.maximum(1 / ops.cast(steps, self._dtype), 1 - decay)

        solved, whitened, changes = [], [], []
        for block, block_state in self._blocks.iterate_blocks(state):
            h, h0, e0 = (block.rotate(block_state, block.stack(v.parts)) for v in (g, g0, d0))
            # The rows' power ¾ suits momentum before P⁻¹. Here β's comes after it, so P keeps ½.
            squares, inverse = Block.update_diagonal(
                block, block_state, h, weigh(TUNING.squares_decay)
            )
            solved.append(block.unrotate(block_state, h * inverse))
            root = ops.sqrt(inverse)
            whitened.append((h * root, h0 * root, e0 / root))
            factors = block.update_factors(block_state, h, weigh(TUNING.factors_decay))
            changes.append(factors | {"squares": squares})
        self._store(state | merge_states(changes), steps)
        vectors = (Parts(list(parts)) for parts in zip(*whitened, strict=True))
        return Parts(self._blocks.unstack(solved)), Whitened(*vectors)

    def orthogonalize(self, direction: Parts) -> Parts:
        """Orthogonalise the hidden kernels' parts of a search direction, keeping their norms."""
        parts = dict(enumerate(direction.parts))
        for block in self._hidden_blocks:
            parts |= block.unstack(orthogonalize(block.stack(direction.parts)))
        return Parts(list(parts.values()))

    def _store(self, state: Tensors, steps: Tensor) -> None:
        """Assign the state, with new bases if they are due."""
        assign, blocks = self._optimizer.assign, self._blocks
        next_refresh = ops.convert_to_tensor(self._next_refresh)
        is_due = steps >= next_refresh
        result = dict(state)
        if any(block.widths for block in blocks.blocks):
            result = ops.cond(
                is_due, lambda: state | blocks.update_bases(state, ops.eigh), lambda: state
            )
        for name, variable in self._state.items():
            assign(variable, result[name])
        following = steps + ops.minimum(steps, TUNING.refresh_period + steps // 10)
        assign(self._next_refresh, ops.where(is_due, following, next_refresh))
        assign(self._steps, steps)


def _choose_hidden_blocks(matrices: list[Group], variables: Sequence[Any]) -> list[Block]:
    """Stacks of the kernels before the last, as far as they are cheap to orthogonalise."""
    stacks = collections.defaultdict[tuple[int, int], list[Group]](list)
    for group in matrices[:-1]:
        first = variables[group.indices[0]]
        is_narrow = min(group.rows, group.columns) <= TUNING.max_orthogonalized_width
        if is_narrow and first.name.endswith("kernel") and not first.constraint:
            stacks[group.rows, group.columns].append(group)
    return [Block(groups) for groups in stacks.values()]


def _is_large_table(group: Group, variables: Sequence[Any]) -> bool:
    """β needs whole vectors in the basis, and rotating those would cost more than the batch."""
    return variables[group.indices[0]].name == "embeddings" and group.rows > registry.WIDTHS[0]


def _initialize_constant(value: Any, shape: Any, dtype: str) -> Tensor:
    return ops.convert_to_tensor(value, dtype)
