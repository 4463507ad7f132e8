"""The training methods, and one timed run of a method on a problem."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras

import keras_cg
from benchmarks.harness import UNLIMITED_EPOCHS, Recorder
from benchmarks.pde.case import Case, Network
from benchmarks.pde.pinnacle import PINNACLE
from benchmarks.pde.suite import BOX_PROBLEMS

_ADAM_SHARE = 0.25  # Of the time, before L-BFGS.


class Method(NamedTuple):
    label: str
    train: Callable[[str, Case, float], Recorder]  # Of the problem's name, its case and a timeout.


def train_residuals(case: Case, phases: list[tuple[Any, float]], **options: Any) -> Recorder:
    """Train with each optimizer until its timeout. The clock includes validation and tracing."""
    recorder = Recorder(lambda: case.compute_error(network))
    network = Network(case)
    problem = keras_cg.Residuals(network, **case.terms)
    for optimizer, timeout in phases:
        recorder.timeout = timeout
        problem.compile(optimizer)
        problem.fit(epochs=UNLIMITED_EPOCHS, verbose=0, callbacks=[recorder], **options)
    return recorder


def train_bfgs(step_count: int, name: str, case: Case, timeout: float) -> Recorder:
    return train_residuals(case, [(keras_cg.BFGS(), timeout)], steps_per_epoch=step_count)


def train_adam_lbfgs(rate: float, name: str, case: Case, timeout: float) -> Recorder:
    adam, lbfgs = keras.optimizers.Adam(rate), keras_cg.LBFGS(memory=50)
    return train_residuals(case, [(adam, _ADAM_SHARE * timeout), (lbfgs, timeout)])


def train_deepxde(name: str, case: Case, timeout: float) -> Recorder:
    from benchmarks.pde import with_deepxde  # It imports TensorFlow.

    return with_deepxde.train_model(BOX_PROBLEMS[name], case, timeout)


METHODS = {
    "newton": Method(
        "`NewtonCG()`", lambda _, c, t: train_residuals(c, [(keras_cg.NewtonCG(), t)])
    ),
    # The report shows the best of the methods that share a label, on each problem.
    **{f"bfgs-{n}": Method("`BFGS()`", partial(train_bfgs, n)) for n in (25, 100, 400)},
    **{
        f"adam-{rate}": Method("Adam, then L-BFGS", partial(train_adam_lbfgs, rate))
        for rate in (0.001, 0.003, 0.01)
    },
    "deepxde": Method("DeepXDE", train_deepxde),
}


def enable_float64() -> None:
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.config.set_x64_mode("explicit_x64")


def load_case(name: str, reference_directory: Path | None) -> Case:
    if name in PINNACLE:
        return PINNACLE[name].load_case(reference_directory)
    return BOX_PROBLEMS[name].create_case()


def run_method(
    problem: str, method: str, seed: int, timeout: float, reference_directory: Path | None
) -> dict[str, Any]:
    """Return a record of the arguments, the backend and the fields of a `harness.Run`."""
    enable_float64()
    keras.utils.set_random_seed(seed)
    recorder = METHODS[method].train(problem, load_case(problem, reference_directory), timeout)
    record = {"problem": problem, "method": method, "seed": seed, "timeout": timeout}
    return record | {"backend": keras.backend.backend(), "run": dataclasses.asdict(recorder.run)}
