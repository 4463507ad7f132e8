"""Derivatives of functions from lists of tensors to lists of tensors."""

import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_cg.backend.protocol import Function, Pullback, Tensors
from keras_cg.backend.tensorflow.private import is_tape_recording, override_gradients

# A graph with a loop cannot be split, and a ForwardAccumulator cannot enter one.
LOOPS_NEED_REVERSE = True
# An op without a derivative may give zero where it should raise.
LOSES_TANGENTS = True


def vjp(function: Function, primals: Tensors) -> tuple[Tensors, Pullback, Any]:
    """The outputs, the map u ↦ Jᵀu, and the function's extra result."""
    primals = [tf.identity(primal) for primal in primals]  # A tensor given twice is two inputs.
    if tf.executing_eagerly() or is_tape_recording():
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(primals)
            outputs, extra = function(*primals)
        differentiate = tape.gradient
    else:
        # Under a persistent tape, each loop would be traced with the derivatives of all orders.
        (outputs, extra), differentiate = function(*primals), tf.gradients

    def pullback(cotangents: Tensors) -> Tensors:
        with override_gradients(_RESIZING):
            return _densify(differentiate(outputs, primals, cotangents), primals)

    return outputs, pullback, extra


def linearize(
    function: Function, primals: Tensors, tangents: Tensors, forward: bool
) -> tuple[Tensors, Tensors, Pullback]:
    """The outputs, Jv, and the map u ↦ Jᵀu.

    Jv comes from a ForwardAccumulator, or else from two reverse passes: Jᵀu is linear in u, so its
    own transpose is J. That works for recurrent layers too, where the accumulator raises.
    """
    if forward:
        with tf.autodiff.ForwardAccumulator(primals, tangents) as accumulator:
            outputs, pullback, _ = vjp(function, primals)
        return outputs, _densify(accumulator.jvp(outputs), outputs), pullback

    outputs, pullback, _ = vjp(function, primals)
    _, transpose, _ = vjp(lambda *u: (pullback(list(u)), None), _create_zeros(outputs))
    with override_gradients(_OPAQUE):
        return outputs, transpose(tangents), pullback


def hessian_product(
    function: Callable[..., Any], primals: Tensors, tangents: Tensors
) -> tuple[Tensors, Tensors]:
    """The gradient of a scalar function, and its Hessian's product with the tangents."""

    def compute_gradient(*primals: Any) -> tuple[Tensors, None]:
        (value,), pullback, _ = vjp(lambda *args: ([function(*args)], None), list(primals))
        return pullback([tf.ones_like(value)]), None

    gradients, pullback, _ = vjp(compute_gradient, primals)
    with override_gradients(_OPAQUE):
        return gradients, pullback(tangents)


def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """`function` on every slice along the first axis, as one batched computation."""
    if tf.nest.flatten(elements)[0].shape[0] == 1:  # Avoids the cost of converting the graph.
        single = function(tf.nest.map_structure(lambda x: x[0], elements))
        return tf.nest.map_structure(lambda x: x[None], single)

    # The converter logs its fallbacks despite `warn=False`, and its errors before it raises them.
    def is_from_elsewhere(log_record: logging.LogRecord) -> bool:
        return log_record.filename != "pfor.py"

    tf.get_logger().addFilter(is_from_elsewhere)
    try:
        return tf.vectorized_map(function, elements, warn=False)
    finally:
        tf.get_logger().removeFilter(is_from_elsewhere)


def _create_zeros(tensors: Tensors) -> Tensors:
    return [tf.zeros_like(tensor) for tensor in tensors]


def _densify(derivatives: Tensors, like: Tensors) -> Tensors:
    return [
        tf.zeros_like(tensor) if derivative is None else tf.convert_to_tensor(derivative)
        for derivative, tensor in zip(derivatives, like, strict=True)
    ]


def _resize_gradient(resize: Callable[..., Any], transpose: Callable[..., Any]) -> Any:
    """Resizing is linear, so the gradient of its gradient is the resizing itself."""

    def compute_gradient(op: Any, cotangent: Any) -> Tensors:
        options = {name: op.get_attr(name) for name in ("align_corners", "half_pixel_centers")}
        images = tf.stop_gradient(op.inputs[0])
        wide = tf.cast(images, tf.float32)  # The dtype that TensorFlow resizes in.

        @tf.custom_gradient
        def pullback(u: Any) -> tuple[Any, Callable[[Any], Any]]:
            return (
                transpose(grads=u, original_image=wide, **options),
                lambda v: resize(images=v, size=tf.shape(u)[1:3], **options),
            )

        return [tf.cast(pullback(cotangent), images.dtype), None]

    return compute_gradient


def _raise_no_derivative(op: Any, *cotangents: Any) -> Tensors:
    raise LookupError("`tf.numpy_function` has no derivative")


# Without these rules TensorFlow takes the second derivative of these ops to be zero, and in half
# precision even the first derivative of bicubic resizing.
_RESIZING = {
    "ResizeBilinear": _resize_gradient(tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeBilinearGrad),
    "ResizeBicubic": _resize_gradient(tf.raw_ops.ResizeBicubic, tf.raw_ops.ResizeBicubicGrad),
}
_OPAQUE = {"PyFunc": _raise_no_derivative, "PyFuncStateless": _raise_no_derivative}
