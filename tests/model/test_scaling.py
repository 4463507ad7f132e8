"""Single-process tests of XLA shapes, reduced precision, prefetching and interrupted saves."""

import threading
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import ops

import keras_cg
from keras_cg import limits
from keras_cg.backend import backend
from keras_cg.curvature.products import Products
from keras_cg.data.examples import Block, Examples
from keras_cg.data.subset import Subset
from keras_cg.network import traits
from keras_cg.numerics.linear_cg import conjugate_gradient
from keras_cg.objective.point import Point
from model_cases import X, Y, assert_same_weights, compile_model, create_mlp, fit, tensorflow_only


@tensorflow_only
@pytest.mark.parametrize(("metrics", "lengths"), [(None, {11}), (["mae"], {11, 4})])
def test_xla_compiles_static_shapes_and_pads_the_short_chunk(metrics, lengths):
    traced_lengths = set()

    class ShapeRecorder(keras.layers.Identity):
        def call(self, inputs):
            if type(inputs).__name__ == "SymbolicTensor":
                traced_lengths.add(inputs.shape[0])
            return inputs

    network = keras.Sequential([keras.Input((3,)), ShapeRecorder(), keras.layers.Dense(1)])
    model = compile_model("classic", network, jit_compile=True, metrics=metrics)
    losses = fit(model, batch_size=11)["loss"]
    assert losses[-1] < losses[0]
    assert traced_lengths - {traits.ROWS} == lengths  # `ROWS` is only traced, not compiled.


def create_centred_network():
    return create_mlp(keras.layers.Lambda(lambda h: h - ops.mean(h, axis=0)))


@pytest.mark.parametrize(
    ("network", "loss", "is_padded"),
    [
        (create_mlp, "mse", True),
        (create_mlp, keras.losses.Huber(reduction="sum"), True),
        (create_mlp, keras.losses.MeanSquaredError("mean_with_sample_weight"), True),
        (create_mlp, lambda y, y_pred: ops.mean((y - y_pred) ** 2), False),
        (create_centred_network, "mse", False),
    ],
    ids=["mean", "sum", "weighted mean", "a loss that takes its own mean", "batch statistics"],
)
def test_padding_changes_no_value_gradient_or_product(network, loss, is_padded):
    def evaluate_initial_point(**options):
        model = compile_model("classic", network(), loss, **options)
        objective = model.get_objective(
            model.create_source(X, Y, np.abs(X[:, 0]), batch_size=10).read_epoch()
        )
        point = Point.at(objective)
        product = Products(route="forward").at(point)(point.weights)
        return objective.terms[0].should_pad(point.parts[0].subset), np.r_[
            point.value, point.gradient, product
        ]

    pads, actual = evaluate_initial_point(jit_compile=True)
    assert pads == is_padded
    np.testing.assert_allclose(
        actual, evaluate_initial_point(run_eagerly=True)[1], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("bits", [10, 7], ids=["tf32", "bfloat16"])
def test_cg_converges_when_matrix_units_round_their_inputs(bits):
    """Every matrix product of Gv for a two-layer network, with its inputs rounded."""
    rng = np.random.default_rng(0)
    x, w1, w2 = (rng.normal(size=s) / s[0] ** 0.5 for s in [(256, 20), (20, 30), (30, 5)])
    x *= 16

    def round_values(a):
        mantissa, exponent = np.frexp(a)
        return np.ldexp(np.round(mantissa * 2 ** (bits + 1)) / 2 ** (bits + 1), exponent)

    def product(v, round_input):
        def multiply(a, b):
            return round_input(a) @ round_input(b)

        h = np.tanh(multiply(x, w1))
        v1, v2 = v[: w1.size].reshape(w1.shape), v[w1.size :].reshape(w2.shape)
        jv = (multiply(multiply(x, v1) * (1 - h * h), w2) + multiply(h, v2)) / len(x)
        return np.append(multiply(x.T, multiply(jv, w2.T) * (1 - h * h)), multiply(h.T, jv))

    if bits == 7:
        np.testing.assert_array_equal(round_values(x), x.astype(ml_dtypes.bfloat16).astype(float))
    b, damping = product(rng.normal(size=w1.size + w2.size), np.asarray), 1e-3
    d, *_ = conjugate_gradient(lambda v: product(v, round_values), b, damping, max_iterations=100)
    residual = product(d, np.asarray) + damping * d - b
    assert np.linalg.norm(residual) < 4 * 2.0**-bits * np.linalg.norm(b)


@tensorflow_only
def test_newton_trains_when_every_matrix_product_takes_bfloat16():
    class Rounding(keras.layers.Dense):
        """Casts round the tangents and the gradients that pass through them too."""

        def call(self, inputs):
            def round_values(a):
                return ops.cast(ops.cast(a, "bfloat16"), "float32")

            return self.activation(
                round_values(round_values(inputs) @ round_values(self.kernel)) + self.bias
            )

    network = keras.Sequential([keras.Input((3,)), Rounding(8, "tanh"), Rounding(1)])
    model = compile_model(keras_cg.NewtonCG.classic(), network)
    assert fit(model, epochs=30)["loss"][-1] < 0.1 * Y.var()


def test_the_next_chunk_is_read_while_this_one_is_in_use(monkeypatch):
    monkeypatch.setattr(limits, "DATA_BYTES", 0)
    was_read = [threading.Event() for _ in range(4)]

    def read(rows):
        was_read[rows[0] // 10].set()
        return X[rows], Y[rows]

    replicas = backend.Replicas(compile_model())
    sample = Subset(Examples([Block(37, read)]), np.arange(37), 10, replicas)
    for index, chunk in sample.iterate_chunks(0):
        np.testing.assert_array_equal(chunk.x, X[10 * index.position :][:10])
        assert was_read[min(index.position + 1, 3)].wait(60)
        assert not any(event.is_set() for event in was_read[index.position + 2 :])


@pytest.mark.parametrize("method_name", ["save_weights", "write_text"])
def test_a_backup_that_is_interrupted_resumes_exactly(method_name, tmp_path, monkeypatch):
    def train_model(model):
        fit(model, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))])

    uninterrupted, model = compile_model(), compile_model()
    fit(uninterrupted, epochs=4)
    owner = type(model) if method_name == "save_weights" else Path
    write = getattr(owner, method_name)

    def write_partially(self, *args):
        if model.optimizer.state.run.steps < 2:
            return write(self, *args)
        (self if owner is Path else Path(args[0])).write_bytes(b"\x89")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, method_name, write_partially)
        with pytest.raises(KeyboardInterrupt):
            train_model(model)
    train_model(restarted := compile_model())
    assert_same_weights(restarted, uninterrupted, 0)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_checkpoint_that_is_interrupted_keeps_the_previous_file(name, tmp_path, monkeypatch):
    model, only_weights = compile_model(), name.endswith("h5")
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only=only_weights)
    fit(model, epochs=1, callbacks=[checkpoint])
    saved = (tmp_path / name).read_bytes()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(model.optimizer), "save_own_variables", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, epochs=1, callbacks=[checkpoint])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]


def test_a_loss_that_cannot_take_a_mask_trains_unpadded():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model = compile_model("lbfgs", network, lambda y, z: ops.ravel(y - z) ** 2, jit_compile=True)
    assert fit(model, X, X, epochs=15, batch_size=10)["loss"][-1] < 1e-3
