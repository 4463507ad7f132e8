"""Which block each weight gets. The choice follows from shapes and costs, so any layer has one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from keras_cg.backend.device_profile import DeviceProfile
from keras_cg.curvature.blocks.block import Block, Group
from keras_cg.curvature.blocks.embedding import Embedding
from keras_cg.curvature.blocks.kronecker import Kronecker

# A basis has diagonal blocks of at most one of these sizes: the largest that the budget allows.
WIDTHS = (1024, 512, 256, 128, 64, 32)
_MAX_ROTATED_TABLE_ROWS = 256  # In a longer table, two rows seldom occur in the same example.


def create_block(groups: list[Group], width: int, lookup_count: int | None) -> Block:
    """The block for equally shaped matrices. A batch reads `lookup_count` rows of a table."""
    # Splitting the columns into blocks would cost two transpositions, for a smaller gain.
    rotates_columns = groups[0].columns <= width
    if lookup_count and 2 * lookup_count < groups[0].rows:
        return Embedding(groups[0], rotates_columns, lookup_count)
    is_long_table = lookup_count and groups[0].rows > _MAX_ROTATED_TABLE_ROWS
    return Kronecker(groups, 1 if is_long_table else width, rotates_columns)


def choose_blocks(
    variables: Sequence[Any],
    stacks: list[list[Group]],
    budget: float,
    lookup_counts: Mapping[int, int] | None = None,
) -> list[Block]:
    """A block for each stack of matrices.

    Args:
        variables: The trainable variables.
        stacks: Lists of equally shaped matrices. A table must be alone in its list.
        budget: The multiplications that rotating one gradient may take.
        lookup_counts: The rows that a batch reads of each table, by the table's variable index.
    """
    for width in WIDTHS:
        blocks = [
            # Projecting a step that mixes weights would converge to the wrong point.
            Block(groups)
            if any(variables[index].constraint for index in groups[0].indices)
            else create_block(groups, width, (lookup_counts or {}).get(groups[0].indices[0]))
            for groups in stacks
        ]
        if sum(map(count_rotation_cost, blocks)) <= budget:
            break
    return blocks


def count_rotation_cost(block: Block) -> int:
    """The multiplications in `block.rotate`."""
    return math.prod(block.rotated_shape) * sum(width for _, width in block.widths if width > 1)


def count_refresh_cost(block: Block, profile: DeviceProfile) -> float:
    """The time of the block's eigendecompositions, in multiplications of a matmul."""
    sizes = (count * width**2 * max(width, 256) for count, width in block.widths if width > 1)
    return profile.eigh_cost * block.shape[0] * sum(sizes)


def count_orthogonalization_cost(shape: tuple[int, ...]) -> int:
    """The multiplications in `orthogonalize`, for matrices of this stacked shape."""
    count, short, long = shape[0], min(shape[1:]), max(shape[1:])
    return 5 * count * short**2 * (2 * long + short)


def group_variables(variables: Sequence[Any]) -> tuple[list[Group], Group]:
    """The matrices, and all other weights as one column.

    A layer's later weights, such as a bias or a recurrent kernel, join its matrix if they fit.
    """
    matrices: list[Group] = []
    vectors = Group([], [], 1)
    for index, variable in enumerate(variables):
        shape, group = tuple(variable.shape), vectors
        last = matrices[-1] if matrices and matrices[-1].indices[-1] == index - 1 else None
        if (
            last
            and all(shape)
            and _get_layer_path(variables[index - 1]) == _get_layer_path(variable)
            and last.columns in (math.prod(shape), choose_column_count(shape))
        ):
            group = last
        elif len(shape) > 1 and math.prod(shape) > 1:
            matrices.append(group := Group([], [], choose_column_count(shape)))
        group.indices.append(index)
        group.shapes.append(shape)
    return matrices, vectors


def choose_column_count(shape: tuple[int, ...]) -> int:
    """Split a tensor between the two axes that come nearest to two rows for each column."""
    counts = [math.prod(shape[i:]) for i in range(1, len(shape))]
    return min(counts, key=lambda n: max(2 * n, math.prod(shape) / max(n, 1)), default=1)


def _get_layer_path(variable: Any) -> str:
    return variable.path.rpartition("/")[0]
