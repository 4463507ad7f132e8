"""Full-batch steps on device tensors, under an accelerator's profile, against NumPy vectors."""

import collections
import dataclasses

import keras
import numpy as np
import pytest

import keras_cg
from keras_cg.backend import backend, device_profile
from keras_cg.numerics import vectors
from keras_cg.numerics.linear_cg import conjugate_gradient
from keras_cg.objective.point import Point
from model_cases import (
    METHODS,
    X,
    Y,
    assert_same_weights,
    compile_model,
    create_dense,
    create_mlp,
    fit,
)


@pytest.fixture
def use_profile(monkeypatch):
    def use_profile(platform):
        profile = dataclasses.replace(device_profile.PROFILES[platform], chunk_bytes=2**24)
        monkeypatch.setitem(device_profile.PROFILES, "cpu", profile)

    return use_profile


def create_space(dtype="float32"):
    return vectors.create_vector_space(1, dtype, backend.Replicas(create_mlp()))


def create_constrained_network():
    layers = [
        create_dense(
            4, "tanh", kernel_regularizer=keras.regularizers.L1(0.02), bias_regularizer="l2"
        ),
        create_dense(1, kernel_constraint=keras_cg.Bounds(-0.6, 0.6)),
    ]
    return keras.Sequential([keras.Input((3,)), *layers])


def scale_by_gradient(point, damping, state):
    assert point.gradient.dtype == point.weights.dtype == np.float64

    def precondition(v):
        assert v.dtype == np.float64
        v /= np.abs(point.gradient) + damping + 0.1
        return v

    return precondition


CASES = {
    "classic": (METHODS["classic"], create_mlp),
    "kfac": (
        lambda: keras_cg.NewtonCG(solver="cg", l2=1e-3, gradient_samples="all", seed=0),
        create_mlp,
    ),
    "bounds and L1": (
        lambda: keras_cg.NewtonCG(preconditioner=scale_by_gradient, gradient_samples="all"),
        create_constrained_network,
    ),
    "lbfgs": (lambda: keras_cg.LBFGS(memory=2), create_mlp),
    "wolfe": (METHODS["wolfe"], create_mlp),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_steps_match_those_on_the_host_and_resume_exactly(name, use_profile, tmp_path):
    create_optimizer, create_network = CASES[name]
    expected = compile_model(create_optimizer(), create_network())
    fit(expected, epochs=4)
    use_profile("gpu")
    model = compile_model(create_optimizer(), create_network(), jit_compile=False)
    fit(model, epochs=2)
    model.save_weights(tmp_path / "model.weights.h5")
    fit(model, epochs=2)
    assert_same_weights(model, expected, 1e-3)

    uninterrupted = model.get_weights()
    model.load_weights(tmp_path / "model.weights.h5")
    fit(model, epochs=2)
    for resumed, weight in zip(model.get_weights(), uninterrupted, strict=True):
        np.testing.assert_array_equal(resumed, weight)


@pytest.mark.parametrize("name", ["kfac", "lbfgs"])
def test_a_step_transfers_no_weights_and_no_data(name, use_profile, monkeypatch):
    use_profile("gpu")
    frozen = create_dense(30, trainable=False)
    model = compile_model(CASES[name][0](), create_mlp(frozen), jit_compile=False)
    objective = model.get_objective(model.create_source(X, Y).read_epoch())
    model.optimizer.step(objective)

    sizes = []
    to_numpy, put, numpy = backend.to_numpy, backend.Replicas.put, keras.Variable.numpy

    def record(array):
        sizes.append(np.size(array))
        return array

    def record_put(replicas, arrays, replica):
        sizes.extend(a.size for a in keras.tree.flatten(arrays) if isinstance(a, np.ndarray))
        return put(replicas, arrays, replica)

    monkeypatch.setattr(backend, "to_numpy", lambda tensor: record(to_numpy(tensor)))
    monkeypatch.setattr(backend.Replicas, "put", record_put)
    monkeypatch.setattr(keras.Variable, "numpy", lambda variable: record(numpy(variable)))
    steps = [model.optimizer.step(objective) for _ in range(3)]
    assert steps[2].point.value < steps[0].point.value
    assert 0 < max(sizes) <= 6  # The scalars of one CG iteration.

    frozen.bias.assign(frozen.bias + 1)  # An edit is still found.
    start = Point.at(objective)
    assert not steps[2].point.has_gradient_for(start)
    data_loss = np.mean((model.predict(X, verbose=0) - Y) ** 2)
    assert start.parts[0].value == pytest.approx(data_loss, rel=1e-5)


def test_reshuffled_chunks_are_gathered_on_the_device(use_profile, monkeypatch):
    def create_model():
        return compile_model(
            keras_cg.LBFGS(seed=0), create_mlp(keras.layers.BatchNormalization()), jit_compile=False
        )

    expected = create_model()
    fit(expected, batch_size=20)
    use_profile("gpu")
    uploads, put = [], backend.Replicas.put

    def record_put(replicas, arrays, replica):
        arrays_by_shape = (a.shape for a in keras.tree.flatten(arrays) if isinstance(a, np.ndarray))
        uploads.extend(shape[0] for shape in arrays_by_shape if shape[1:] == X.shape[1:])
        return put(replicas, arrays, replica)

    monkeypatch.setattr(backend.Replicas, "put", record_put)
    model = create_model()
    fit(model, batch_size=20)
    assert [row_count for row_count in uploads if row_count >= 17] == [len(X)]
    assert_same_weights(model, expected)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_cg_iteration_makes_two_compiled_calls_and_one_read(platform, use_profile, monkeypatch):
    use_profile(platform)
    space, counts, dtypes = create_space(), collections.Counter(), set()
    run, to_numpy = space.run, backend.to_numpy
    diagonal = np.geomspace(1, 30, 50)
    on_device, b = space.convert(diagonal), space.convert(np.ones(50))

    def count_read(tensor):
        counts.update(["reads"])
        dtypes.add(to_numpy(tensor).dtype.name)
        return to_numpy(tensor)

    monkeypatch.setattr(space, "run", lambda *a, **k: counts.update(["calls"]) or run(*a, **k))
    monkeypatch.setattr(backend, "to_numpy", count_read)
    x, *_ = conjugate_gradient(lambda v: on_device * v, b, 0.5, max_iterations=25, space=space)
    assert counts == {"calls": 2 * 25 + 2, "reads": 25 + 2}
    assert dtypes == {"float64" if platform == "gpu" else "float32"}
    np.testing.assert_allclose(x, 1 / (diagonal + 0.5), rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_inner_products_keep_their_range_and_digits(scale, use_profile):
    use_profile("gpu")
    space = create_space()
    a = (scale * np.array([4096.0, 1 / 3, -4096.0] * 1000)).astype("float32")
    b = np.full_like(a, scale)
    expected = a[1].astype("float64") * b[1] * 1000
    assert space.dot(space.convert(a), space.convert(b)) == pytest.approx(
        expected, rel=1e-10, abs=0
    )
