"""What each worker of test_workers.py runs. The test runs the same in one process, to compare."""

import contextlib
import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_cg
from keras_cg import Box, Term, derivatives
from keras_cg.distributed.workers import Workers
from model_cases import (
    METHODS,
    X,
    Y,
    compile_model,
    create_dense,
    create_epoch_callback,
    create_mlp,
    get_flat_weights,
)

OPTIMIZERS = {
    **{name: METHODS[name] for name in ("direct", "classic", "lbfgs", "wolfe")},
    # Longer steps would magnify the rounding of the sum over workers.
    "sampled": lambda: keras_cg.NewtonCG(
        gradient_samples=12, curvature_samples=6, learning_rate=0.25
    ),
    "rcg": lambda: keras_cg.RCG(0.05),
    "adam": lambda: keras.optimizers.Adam(0.01),
}


def create_shuffled_dataset(seed):
    """Another order on each worker, as a shuffle with no seed gives."""
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(37, seed, False).batch(9)


def compute_results(scope, index):
    """Only the chief's seed and order may count. The last batch, of one, leaves a replica idle."""
    results = {}
    for name, optimizer in OPTIMIZERS.items():
        keras.utils.set_random_seed(index)
        on_arrays = name in ("lbfgs", "adam")
        with scope():
            network = (
                create_mlp(keras.layers.BatchNormalization()) if name == "lbfgs" else create_mlp()
            )
            model = compile_model(optimizer(), network, metrics=["mae"] if on_arrays else None)
        data = (X, Y, 9) if on_arrays else (create_shuffled_dataset(index),)
        options = {"validation_data": (X, Y)} if on_arrays else {}
        history = model.fit(*data, epochs=2, verbose=0, shuffle=False, **options).history
        results[name] = [*get_flat_weights(model), *history["loss"], *history.get("val_mae", [])]
    curvature = keras_cg.GaussNewton(model, create_shuffled_dataset(index))
    results["product"] = curvature.as_scipy() @ get_flat_weights(model)
    results["evaluate"] = model.evaluate(create_shuffled_dataset(index), verbose=0)
    results["predict"] = model.predict(X, 10, verbose=0).ravel()
    results["train_on_batch"] = [*model.train_on_batch(X[:9], Y[:9]), *get_flat_weights(model)]
    results["raw_units"] = train_on_raw_units(scope, index)
    results["residuals"] = solve_equation(scope, index)
    return {name: list(map(float, values)) for name, values in results.items()}


def train_on_raw_units(scope, index):
    """Only the chief can repeat the draw of a kernel, which has no bias to show it is untrained."""
    keras.utils.set_random_seed(index)
    with scope():
        layers = [keras.layers.Dense(3, "tanh", use_bias=False), create_dense(1)]
        model = compile_model("lbfgs", keras.Sequential([keras.Input((3,)), *layers]))
    return np.array(model.fit(1e3 * X, 100 * Y, epochs=2, verbose=0).history["loss"]) / 1e4


def solve_equation(scope, index):
    """u′ = u from u(0) = 1. Only the chief's draws may count."""
    keras.utils.set_random_seed(index)
    with scope():
        layers = [create_dense(3, "tanh", dtype="float64"), create_dense(1, dtype="float64")]
        problem = keras_cg.Residuals(
            keras.Sequential([keras.Input((1,)), *layers]),
            inside=Term(lambda u, p: derivatives(u, p, [(0,)])[0] - u(p), Box([0], [1])),
            start=Term(lambda u, p: u(p) - 1, Box([0], [0])),
        )
        problem.compile(keras_cg.NewtonCG())
    return [*problem.fit(epochs=2, verbose=0).history["loss"], *get_flat_weights(problem)]


def collect_faults(scope, index, output_directory):
    """Inputs that differ between the workers. None may cause a deadlock."""
    results = {}

    @contextlib.contextmanager
    def record_error(name):
        try:
            yield
        except Exception as error:
            results[name] = str(error)

    with scope():
        model = compile_model("lbfgs", metrics=["mae"])
    with record_error("count"):
        model.fit(X[index:], Y[index:], verbose=0)
    with record_error("shards"):
        model.fit(X[index:36:2], Y[index:36:2], verbose=0)
    with record_error("predict"):
        model.predict(np.roll(X, index, axis=0), verbose=0)

    worker_directory = Path(output_directory, str(index))
    worker_directory.mkdir()
    callbacks = [
        keras.callbacks.ModelCheckpoint(worker_directory / "model.keras"),
        keras.callbacks.CSVLogger(worker_directory / "log.csv"),
        keras.callbacks.BackupAndRestore(worker_directory / "backup", delete_checkpoint=False),
        create_epoch_callback(
            lambda epoch, _: setattr(model, "stop_training", index == epoch == 1)
        ),
    ]
    results["epochs"] = model.fit(X, Y, epochs=5, callbacks=callbacks, verbose=0).epoch
    with record_error("backup"):
        model.fit(X, Y, epochs=5, callbacks=callbacks[2:3], verbose=0)

    objective = model.get_objective(model.create_source(X, Y).read_epoch())
    with record_error("pass"):
        objective.passes.sum(
            objective.terms[0].whole, lambda *_: tf.ones(1) * (1 / index), 1, "float32"
        )
    results["synchronized"] = Workers(objective.replicas).all_gather(index + 5)
    return results


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    print(
        json.dumps(
            [
                compute_results(strategy.scope, index),
                collect_faults(strategy.scope, index, sys.argv[1]),
            ]
        )
    )
