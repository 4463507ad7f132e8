"""The automatic choice of XLA for the gradient on TensorFlow's CPU."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_cg
from keras_cg.backend import device_profile
from keras_cg.optimizers.stochastic.tuning import TUNING

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(20, size=(5000, 3))
TARGETS = np.sin(TOKENS).sum(axis=1, keepdims=True) + 0.5 * RANDOM.normal(size=(5000, 1))
COST = 3000  # A little below one example's multiplications.


@keras.saving.register_keras_serializable("tests")
class XlaProbe(keras.Layer):
    """The identity. It records whether each trace is for XLA, and may call back into Python."""

    traces = []  # noqa: RUF012
    calls_python = False

    def call(self, x):
        self.traces.append(tf.__internal__.get_enclosing_xla_context() is not None)
        if self.calls_python:
            return x + tf.ensure_shape(tf.numpy_function(lambda: np.float32(0), [], "float32"), ())
        return x


@pytest.fixture(autouse=True)
def fuse_after_10000_examples(monkeypatch):
    profile = dataclasses.replace(device_profile.PROFILES["cpu"], step_overhead=1e5)
    monkeypatch.setitem(device_profile.PROFILES, "cpu", profile)
    tuning = dataclasses.replace(
        TUNING, min_fused_call_count=3, min_fused_cost=COST * 10_000, unfused_cost=COST
    )
    monkeypatch.setattr(keras_cg.NewtonCG, "tuning", tuning)
    monkeypatch.setattr(XlaProbe, "traces", [])


def train(epochs, tokens=TOKENS, **options):
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(20, 4), XlaProbe(), layers.Flatten(), layers.Dense(1)]
    model = keras_cg.wrap(keras.Sequential([keras.Input((3,), dtype="int32"), *stack]))
    model.compile(keras_cg.NewtonCG(gradient_samples=500), "mse", **options)
    model.fit(tokens, TARGETS, epochs=epochs, verbose=0)
    return model


def test_only_a_long_run_is_fused_and_it_fits_to_the_noise():
    train(1)
    train(3, jit_compile=False)
    assert not any(XlaProbe.traces)
    assert train(3).history.history["loss"][-1] == pytest.approx(0.5**2, rel=0.1)
    assert any(XlaProbe.traces)


def test_a_loaded_model_makes_the_same_choice(tmp_path):
    train(1).save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").fit(TOKENS, TARGETS, epochs=2, verbose=0)
    assert any(XlaProbe.traces)


def test_an_operation_that_xla_refuses_runs_without_it(monkeypatch):
    monkeypatch.setattr(XlaProbe, "calls_python", True)
    assert train(3).optimizer.iterations == 30
    assert any(XlaProbe.traces)


def test_an_index_out_of_range_is_an_error_before_any_fused_step():
    tokens = TOKENS.copy()
    tokens[4500, 1] = 20
    with pytest.raises(Exception, match=r"20 is not in \[0, 20\)"):
        train(3, tokens)
    assert not any(XlaProbe.traces)
