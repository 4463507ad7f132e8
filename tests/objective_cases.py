"""Tiny models with their data. Each case combines several edge cases."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import layers, losses, ops, regularizers

from keras_cg.data.sources import Source
from keras_cg.network.weights import get_model_dtype
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from objective_oracle import use_dtypes

ROWS = 6
CASES = {}


@dataclasses.dataclass
class Case:
    model: Any
    x: Any
    y: Any
    loss: Any = "mse"
    weight: Any = None
    loss_weights: Any = None
    links: tuple = ()  # For each output, the activation whose logits the loss reads.
    chunk: int = 3
    step: float = 1e-6  # The finite-difference step of the oracle's Jacobian.
    tolerance: float = 2e-5  # The oracle's relative accuracy.

    def compile(self, model=None, **options):
        model = self.model if model is None else model
        model.compile(loss=self.loss, loss_weights=self.loss_weights, **options)
        return model

    def create_point(self, chunk=None):
        dtype = get_model_dtype(self.model)
        source = Source(self.x, self.y, self.weight, dtype=dtype, batch_size=chunk or self.chunk)
        objective = Objective.from_model(self.model, source.read_epoch())
        return Point.at(objective, objective.layout.read())


def build_case(name, policy="float64", floatx="float32", **options):
    """The same weights and data in every precision."""
    with use_dtypes(policy, floatx):
        instance = CASES[name]()
        if not instance.model.built:
            instance.model(keras.tree.map_structure(ops.convert_to_tensor, instance.x))
        for i, variable in enumerate(instance.model.trainable_variables):
            variable.assign(draw_normal(*variable.shape, seed=100 + i) / 2)
        instance.compile(**{"jit_compile": False, **options})
    return instance


def draw_normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), "float32")


def create_labels(classes, *shape):
    return np.random.default_rng(1).integers(classes, size=(ROWS, *shape)).astype("int32")


def create_positive_values(*shape):
    return np.abs(draw_normal(ROWS, *shape, seed=2))


def create_tokens():
    """Repeated indices, and rows padded with zeros to unequal lengths."""
    return (1 + create_labels(3, 4)) * (np.arange(4) < np.array([[4], [1], [2], [4], [3], [4]]))


def create_sequential(shape, *stack, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def create_regression_case(x, *stack, **options):
    shape = x.shape[1:]
    model = create_sequential(shape, *stack, layers.Flatten(), layers.Dense(2), dtype=str(x.dtype))
    return Case(model, x, draw_normal(ROWS, 2, seed=3), **options)


def create_classifier(outputs, activation, y, loss, **options):
    model = create_sequential((3,), layers.Dense(3, "tanh"), layers.Dense(outputs, activation))
    return Case(model, draw_normal(ROWS, 3), y, loss, **options)


def register_case(function):
    CASES[function.__name__.removeprefix("create_").removesuffix("_case")] = function
    return function


# Structure


@register_case
def create_dense_case():
    return create_regression_case(draw_normal(ROWS, 3), layers.Dense(3, "tanh"))


@register_case
def create_nested_shared_frozen_case():
    shared_layer, frozen = (
        layers.Dense(2, "tanh"),
        layers.Dense(2, "gelu", kernel_initializer="ones"),
    )
    frozen.trainable = False
    inner = create_sequential((2,), layers.Dense(2, "elu", use_bias=False), layers.Dense(2))
    inner.layers[1].bias.trainable = False
    a, b = keras.Input((2,)), keras.Input((2,))
    model = keras.Model(
        [a, b], [inner(shared_layer(a) * shared_layer(b)), layers.Dense(1)(frozen(shared_layer(a)))]
    )
    x, y = (
        [draw_normal(ROWS, 2), draw_normal(ROWS, 2, seed=1)],
        [draw_normal(ROWS, 2, seed=2), draw_normal(ROWS)],
    )
    return Case(
        model,
        x,
        y,
        ["mse", "log_cosh"],
        [create_positive_values(), create_positive_values()[::-1]],
        [0.3, 2.0],
    )


@register_case
def create_dictionaries_case():
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((1,), name="a")}
    hidden = layers.Dense(3, "tanh")(layers.Concatenate()([inputs["a"], inputs["b"]]))
    outputs = {
        "size": layers.Dense(1, name="size")(hidden),
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
        "spare": layers.Dense(2, name="spare")(hidden),
    }
    return Case(
        keras.Model(inputs, outputs),
        {"a": draw_normal(ROWS, 1), "b": draw_normal(ROWS, 2)},
        {"size": draw_normal(ROWS, seed=1), "kind": create_labels(3)},
        {"size": "mse", "kind": "sparse_categorical_crossentropy"},
        loss_weights={"size": 0.5, "kind": 3.0},
        links=("softmax",),
    )


class WeightSharingModel(keras.Model):
    """Applies one layer three times, ties the output to its kernel, and never calls another."""

    def __init__(self):
        super().__init__()
        self.first, self.repeated, self.unused = (layers.Dense(2, "tanh") for _ in range(3))
        self.unused.build((None, 2))

    def call(self, x):
        x = self.first(x)
        for _ in range(3):
            x = self.repeated(x)
        return ops.matmul(x, ops.transpose(self.first.kernel))


@register_case
def create_subclassed_case():
    return Case(WeightSharingModel(), draw_normal(ROWS, 3), draw_normal(ROWS, 3, seed=1))


class BranchingModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Dense(2, "tanh"), layers.Dense(2, "tanh")

    def call(self, x):
        x = self.first(x)
        return ops.cond(ops.all(x < 2), lambda: self.second(x), lambda: x)


@register_case
def create_branching_case():
    return Case(BranchingModel(), draw_normal(ROWS, 3), draw_normal(ROWS, 2))


class Oscillator(keras.Model):
    """Returns u(t) and the residual of u' + u = 0."""

    def __init__(self):
        super().__init__()
        self.u = create_sequential((1,), layers.Dense(4, "tanh"), layers.Dense(1))

    def call(self, t):
        if keras.backend.backend() == "jax":
            import jax

            u, derivative = jax.jvp(self.u, (t,), (ops.ones_like(t),))
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                tape.watch(t)
                u = self.u(t)
            derivative = tape.gradient(u, t)
        return ops.concatenate([u, derivative + u], axis=1)


@register_case
def create_self_differentiating_case():
    return Case(Oscillator(), draw_normal(ROWS, 1), draw_normal(ROWS, 2))


# Layers


@register_case
def create_convolutions_1d_case():
    return create_regression_case(
        draw_normal(ROWS, 7, 2),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2, activation="tanh"),
        layers.MaxPooling1D(3, 2, "same"),
        layers.SeparableConv1D(2, 2),
        layers.Conv1DTranspose(2, 2, strides=2, activation="tanh"),
        layers.DepthwiseConv1D(2),
        layers.AveragePooling1D(2),
    )


@register_case
def create_convolutions_2d_case():
    return create_regression_case(
        draw_normal(ROWS, 5, 5, 2),
        layers.Conv2D(2, 2, strides=2, padding="same", use_bias=False, activation="tanh"),
        layers.Conv2DTranspose(2, 2, strides=2),
        layers.DepthwiseConv2D(2, activation="tanh"),
        layers.SeparableConv2D(2, 2),
        layers.AveragePooling2D(3, 2, "same"),
        layers.UpSampling2D(),
        layers.GlobalAveragePooling2D(),
    )


@register_case
def create_grouped_channels_first_case():
    return create_regression_case(
        draw_normal(ROWS, 2, 5, 5),
        layers.Conv2D(2, 2, groups=2, activation="tanh", data_format="channels_first"),
        layers.MaxPooling2D(data_format="channels_first"),
        chunk=ROWS,
    )


def create_tied_images(*shape):
    """Half of each example is constant, so that pooling windows hold ties."""
    x = draw_normal(ROWS, *shape)
    x[:, : shape[0] // 2 + 1] = x[:, :1].mean(axis=tuple(range(1, x.ndim)), keepdims=True)
    return x


@register_case
def create_pooling_2d_case():
    return create_regression_case(
        create_tied_images(12, 12, 1),
        layers.Conv2D(2, 2, activation="relu"),
        layers.MaxPooling2D(),  # Odd: a row and a column are dropped.
        layers.Conv2D(2, 1),
        layers.MaxPooling2D(3, 2, "same"),  # Overlapping.
        layers.MaxPooling2D(padding="same"),  # Odd: padded.
        layers.GlobalMaxPooling2D(),
    )


@register_case
def create_pooling_3d_case():
    pool = layers.MaxPooling3D(dtype="float32")
    if keras.config.floatx() == "float64":  # For the oracle: TensorFlow has no such kernel.
        pool = layers.Lambda(lambda x: ops.max(ops.reshape(x, (-1, 2, 8, 1, 1, 2)), axis=2))
    return create_regression_case(
        create_tied_images(5, 3, 3, 1),
        layers.Conv3D(2, 2, activation="tanh"),
        pool,
        layers.Conv3DTranspose(1, 2),
    )


@register_case
def create_normalisation_case():
    return create_regression_case(
        draw_normal(ROWS, 2, 4),
        layers.Dense(4, "tanh"),
        layers.BatchNormalization(),
        layers.PReLU(shared_axes=[1]),
        layers.GroupNormalization(1),
        layers.LayerNormalization(),
        layers.UnitNormalization(),
        chunk=ROWS,
    )


@register_case
def create_attention_case():
    inputs = keras.Input((4,), dtype="int32")
    x = layers.Embedding(4, 2, mask_zero=True)(inputs)
    x = x + layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    x = layers.EinsumDense("abc,cd->abd", (None, 2), "tanh")(layers.Attention()([x, x]))
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(x))
    return Case(model, create_tokens(), draw_normal(ROWS, 2))


@register_case
def create_bidirectional_lstm_case():
    embedding = layers.Embedding(4, 2, mask_zero=True)
    return create_regression_case(create_tokens(), embedding, layers.Bidirectional(layers.LSTM(1)))


@register_case
def create_recurrent_tagger_case():
    model = create_sequential(
        (4,),
        layers.Embedding(4, 2, mask_zero=True),
        layers.GRU(1, return_sequences=True),
        layers.SimpleRNN(2, return_sequences=True),
        layers.Dense(3, "softmax"),
    )
    loss = "sparse_categorical_crossentropy"
    return Case(
        model,
        create_tokens(),
        create_labels(3, 4),
        loss,
        create_positive_values(4),
        links=("softmax",),
    )


@register_case
def create_time_distributed_case():
    return create_regression_case(
        draw_normal(ROWS, 2, 3, 1),
        layers.TimeDistributed(layers.Conv1D(2, 2, activation="tanh")),
        layers.TimeDistributed(layers.Dense(2, "tanh")),
    )


@register_case
def create_resizing_case():
    return create_regression_case(
        draw_normal(ROWS, 3, 3, 1),
        layers.Conv2D(2, 2),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Resizing(3, 3, "bicubic"),
        layers.Conv2D(1, 2),
        step=1e-2,  # TensorFlow resizes in float32.
        tolerance=1e-3,
    )


@register_case
def create_strings_case():
    x = ops.convert_to_tensor([[letter] for letter in "abcabz"], "string")
    lookup = layers.StringLookup(vocabulary=list("abc"))
    model = create_sequential(
        (1,), lookup, layers.Embedding(4, 2), layers.Dense(2, "tanh"), dtype="string"
    )
    return Case(model, x, draw_normal(ROWS, 1, 2))


# Losses


@register_case
def create_softmax_dense_case():
    loss = losses.CategoricalCrossentropy(label_smoothing=0.1)
    return create_classifier(3, "softmax", np.eye(3)[create_labels(3)], loss, links=("softmax",))


@register_case
def create_logits_sparse_case():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1)
    return create_classifier(3, None, create_labels(3), loss, weight=create_positive_values())


@register_case
def create_sigmoid_case():
    return create_classifier(
        1, "sigmoid", create_labels(2), "binary_crossentropy", links=("sigmoid",)
    )


@register_case
def create_focal_case():
    return create_classifier(
        2, "sigmoid", create_labels(2, 2), "binary_focal_crossentropy", links=("sigmoid",)
    )


@register_case
def create_probabilities_case():
    """This loss does not read the logits."""
    return create_classifier(3, "softmax", np.eye(3)[create_labels(3)], "kl_divergence")


@register_case
def create_user_function_case():
    return create_classifier(2, None, draw_normal(ROWS, 2), lambda y, z: ops.mean((y - z) ** 4))


def create_reduction_case(reduction):
    x = draw_normal(ROWS, 4, 2) * (create_tokens() > 0)[..., None]
    model = create_sequential((4, 2), layers.Masking(), layers.Dense(3))
    loss = losses.MeanSquaredError(reduction=reduction)
    return Case(model, x, draw_normal(ROWS, 4, 3), loss, create_positive_values(4))


REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none")
CASES.update(
    {f"reduction_{name}": functools.partial(create_reduction_case, name) for name in REDUCTIONS}
)


@register_case
def create_coupled_case():
    return create_classifier(2, "sigmoid", create_labels(2, 2).astype("float32"), "dice")


class SideLossLayer(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean((ops.sum(x, axis=-1) - 1) ** 2))
        return x


@register_case
def create_side_terms_case():
    penalties = {
        "kernel_regularizer": regularizers.L1L2(0.1, 0.2),
        "bias_regularizer": lambda bias: ops.sum(bias) ** 4,
        "activity_regularizer": regularizers.L2(0.3),
    }
    return create_regression_case(
        draw_normal(ROWS, 3), layers.Dense(3, "tanh", **penalties), SideLossLayer()
    )


class CustomLossModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(3, "tanh", kernel_regularizer="l2")
        self.last = layers.Dense(2)

    def call(self, x):
        return self.last(self.hidden(x))

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        compiled = super().compute_loss(x, y, y_pred, sample_weight) if self.loss else 0.0
        custom_loss = ops.mean(y_pred**4) + ops.mean((self(2 * x) - 1) ** 2)
        return ops.add(compiled, custom_loss)


@register_case
def create_own_loss_case():
    return Case(
        CustomLossModel(),
        draw_normal(ROWS, 3),
        draw_normal(ROWS, 2),
        weight=create_positive_values(),
    )


@register_case
def create_no_compiled_loss_case():
    return Case(CustomLossModel(), draw_normal(ROWS, 3), None, None)
