"""The check that a function has the second derivatives that a differential equation uses.

A piecewise linear activation has a second derivative of zero almost everywhere. Automatic
differentiation omits the impulses at its kinks, so training would minimise another equation.
"""

import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.backend.operations import Operation, Recording, has_derivative
from keras_cg.backend.protocol import Tensor
from keras_cg.network.jets import Order
from keras_cg.network.taylor import ELEMENTWISE_KINDS, LINEAR_KINDS

_ACTIVATION_NAMES = {"LeakyRelu": "leaky_relu"}  # TensorFlow's other names need only lower case.
_EXTREMUM_NAMES = ("max", "maximum", "min", "minimum")


def check_smoothness(recording: Recording, orders: list[Order]) -> None:
    """Raise a `ValueError` if one of `orders` differentiates a rectifier twice."""
    rectifiers = [
        operation
        for operation in recording.operations
        if _is_rectifier(operation) and not _is_only_used_in_powers(operation, recording)
    ]
    for order in orders:
        if len(order) < 2 or not rectifiers:
            continue
        dependent = [_find_dependent_tensors(recording, column) for column in order]
        for operation in rectifiers:
            if sum(id(operation.outputs[0]) in tensors for tensors in dependent) >= 2:
                name = _ACTIVATION_NAMES.get(operation.name, operation.name.lower())
                raise ValueError(
                    f"The derivative of order {order} passes through the activation '{name}', "
                    "which is piecewise linear: its second derivative is zero except at the kink, "
                    "where it does not exist. Use a smooth activation, such as 'tanh' or 'silu', "
                    "or state the equation as a system of first order."
                )


def _is_rectifier(operation: Operation) -> bool:
    """Return whether it is a piecewise linear activation, or one written as maximum(z, 0)."""
    if operation.name.lower() not in _EXTREMUM_NAMES or operation.kind != "elementwise":
        return operation.kind == "rectifier"
    bounds = map(backend.get_static_value, operation.inputs)
    return any(bound is not None and not np.any(bound) for bound in bounds)


def _is_only_used_in_powers(rectifier: Operation, recording: Recording) -> bool:
    """Return whether it only occurs as in relu(z)³, whose first derivative is continuous."""
    output = id(rectifier.outputs[0])
    powers = {output}
    for operation in recording.operations:
        inputs = set(map(id, operation.inputs))
        is_power = operation.kind == "power" and id(operation.inputs[0]) in powers
        if is_power or (operation.kind == "multiply" and inputs <= powers):
            powers.add(id(operation.outputs[0]))
        elif output in inputs and any(map(has_derivative, operation.outputs)):
            return False
    return output != id(recording.output)


def _find_dependent_tensors(recording: Recording, column: int) -> set[int]:
    """Return the ids of the tensors that may depend on this column of the points.

    The entries that depend on it are tracked through slices and elementwise operations, since a
    part of a model, such as a DeepONet's branch network, may read only the other columns.
    """
    row_count, column_count = recording.input.shape
    mask = np.tile(np.eye(column_count)[column], (row_count or 1, 1))
    masks: dict[int, np.ndarray | None] = {id(recording.input): mask}  # None: any entry may.
    for operation in recording.operations:
        if operation.kind != "constant" and any(id(x) in masks for x in operation.inputs):
            results = _propagate_masks(operation, masks) or [None] * len(operation.outputs)
            for output, result in zip(operation.outputs, results, strict=True):
                if has_derivative(output) and (result is None or result.any()):
                    masks[id(output)] = result
    return set(masks)


def _propagate_masks(
    operation: Operation, masks: dict[int, np.ndarray | None]
) -> list[np.ndarray | None] | None:
    """Return the mask of each output, or None if it is unknown."""
    first, *others = (x for x in operation.inputs if id(x) in masks)
    mask = masks[id(first)]
    if others or mask is None:
        return None
    if operation.kind in (*ELEMENTWISE_KINDS, "add", "multiply", "cast"):
        return [mask] if first.shape == operation.outputs[0].shape else None
    if operation.kind not in LINEAR_KINDS:
        return None
    if any(has_derivative(x) for x in operation.inputs if x is not first):  # Such as x − constant.
        return [mask] if first.shape == operation.outputs[0].shape else None
    arguments = [x if x is first else backend.get_static_value(x) for x in operation.inputs]
    if any(argument is None for argument in arguments):
        return None
    with backend.eagerly():
        tensor: Tensor = ops.convert_to_tensor(mask, first.dtype)
        outputs = operation.apply(*(tensor if x is first else x for x in arguments))
        return list(map(backend.to_numpy, outputs))
