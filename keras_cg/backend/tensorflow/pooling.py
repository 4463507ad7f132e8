"""Max pooling with the same values, and derivatives that are cheaper and correct on ties."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_cg.backend.pooling import max_pool_by_selection


def max_pool(
    layer: Any, pool: Callable[[Any], Any], inputs: Any, linear: bool = False, xla: bool = False
) -> Any:
    """`pool(inputs)` for a max-pooling layer.

    Args:
        linear: Optimise it for repeated products.
        xla: XLA will compile its second derivative, and would compare only the first 16 bits.
    """
    rank = len(layer.pool_size)
    if rank == 3:  # On a CPU, TensorFlow's gradient goes in full to every tied maximum.
        return max_pool_by_selection(layer, inputs)

    if rank == 2 and layer.data_format == "channels_last" and tf.is_symbolic_tensor(inputs):
        # A rectifier and a bias per channel keep each window's argmax, so they can act after
        # pooling, on a fraction of the numbers.
        op = inputs.op
        if op.type == "Relu":
            return tf.nn.relu(max_pool(layer, pool, op.inputs[0], linear, xla))
        if op.type == "BiasAdd" and op.get_attr("data_format") == b"NHWC":
            return tf.nn.bias_add(max_pool(layer, pool, op.inputs[0], linear, xla), op.inputs[1])

        tiles = layer.pool_size == layer.strides and (
            layer.padding == "valid"
            or all(n and n % k == 0 for n, k in zip(inputs.shape[1:3], layer.strides, strict=True))
        )
        if linear and tiles:
            return _pool_by_mask(inputs, layer.strides)
    return max_pool_by_selection(layer, inputs) if xla else pool(inputs)


def _pool_by_mask(inputs: Any, size: tuple[int, int]) -> Any:
    """With the argmax known, pooling is a mask and an average.

    TensorFlow's own derivatives search for the argmax again at each product, which on a CPU costs
    more than the convolutions around them.
    """
    window = {"ksize": [1, *size, 1], "strides": [1, *size, 1], "padding": "VALID"}

    @tf.custom_gradient
    def pool(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        y = tf.raw_ops.MaxPool(input=x, **window)
        routed = tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=tf.ones_like(y), **window)
        is_argmax = routed > 0

        def compute_gradient(cotangent: Any) -> Any:
            spread = tf.raw_ops.AvgPoolGrad(
                orig_input_shape=tf.shape(x), grad=cotangent * (size[0] * size[1]), **window
            )
            return spread * tf.cast(is_argmax, x.dtype)

        return y, compute_gradient

    return pool(inputs)
