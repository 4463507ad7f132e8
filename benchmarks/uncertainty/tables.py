"""`l2="auto"` against Adam with early stopping, on small tables that two packages ship."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.stats
import sklearn.datasets
import statsmodels.datasets

import keras_cg

EPOCHS = 30
EARLY_STOPPING_EPOCHS = 20


class Table(NamedTuple):
    load: Callable[[], tuple[Any, Any]]
    class_count: int  # 0 for a regression.
    is_held_out: bool = False  # Not used to develop the method.


def load_star98() -> tuple[Any, Any]:
    data = statsmodels.datasets.star98.load_pandas()
    return data.exog, data.endog.NABOVE / data.endog.sum(axis=1)


def load_anes96() -> tuple[Any, Any]:
    frame = statsmodels.datasets.anes96.load_pandas().data
    return frame.drop(columns=["vote", "popul"]), frame.vote


def load_grunfeld() -> tuple[Any, Any]:
    frame = statsmodels.datasets.grunfeld.load_pandas().data
    firms = frame.firm.to_numpy()[:, None] == frame.firm.unique().astype(object)
    return np.c_[np.log(frame[["value", "capital"]]), frame.year, firms], np.log(frame.invest)


TABLES = {
    "diabetes": Table(lambda: sklearn.datasets.load_diabetes(return_X_y=True), 0),
    "star98": Table(load_star98, 0),
    "breast_cancer": Table(lambda: sklearn.datasets.load_breast_cancer(return_X_y=True), 2),
    "wine": Table(lambda: sklearn.datasets.load_wine(return_X_y=True), 3),
    "grunfeld": Table(load_grunfeld, 0, is_held_out=True),
    "anes96": Table(load_anes96, 2, is_held_out=True),
}


def split_table(table: Table, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a 75:25 training and test split, standardised with the training statistics."""
    x, y = (np.asarray(part, "float64") for part in table.load())
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [3 * len(x) // 4])
    x = (x - x[train].mean(0)) / x[train].std(0)
    y = y if table.class_count else (y - y[train].mean()) / y[train].std()
    return [(x[rows].astype("float32"), y[rows, None].astype("float32")) for rows in (train, test)]


def measure_test_loss(table: Table, seed: int, method: str, activation: str) -> tuple[float, float]:
    """Train a network, and return its test loss and the seconds that `fit` took."""
    (x, y), test = split_table(table, seed)
    keras.utils.set_random_seed(seed)
    outputs, loss = {
        0: (1, keras.losses.MeanSquaredError()),
        2: (1, keras.losses.BinaryCrossentropy(from_logits=True)),
        3: (3, keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
    }[table.class_count]
    hidden = [keras.layers.Dense(32, activation) for _ in range(2)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, keras.layers.Dense(outputs)])
    start = time.perf_counter()
    if method == "adam":
        model.compile("adam", loss)
        stop = keras.callbacks.EarlyStopping(
            patience=EARLY_STOPPING_EPOCHS, restore_best_weights=True
        )
        model.fit(x, y, epochs=300, validation_split=0.2, callbacks=[stop], verbose=0)
    else:
        model = keras_cg.wrap(model)
        model.compile(keras_cg.NewtonCG(l2="auto"), loss)
        model.fit(x, y, epochs=EPOCHS, verbose=0)
    seconds = time.perf_counter() - start
    return float(loss(test[1], model(test[0]))), seconds


def print_report(splits: int, activation: str) -> None:
    print('| Table | Rows | Adam\'s test loss | With `l2="auto"` | Ratio | Ratio of times |')
    print("|---|---|---|---|---|---|")
    ratios = []
    for name, table in TABLES.items():
        adam, tuned = (
            np.mean(
                [measure_test_loss(table, seed, method, activation) for seed in range(splits)],
                axis=0,
            )
            for method in ("adam", "auto")
        )
        ratios.append(tuned / adam)
        cells = f"{adam[0]:.4f} | {tuned[0]:.4f} | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f}"
        mark = " (held out)" * table.is_held_out
        print(f"| {name}{mark} | {len(table.load()[1])} | {cells} |", flush=True)
    loss, seconds = scipy.stats.gmean(ratios)
    print(f"| Geometric mean | | | | {loss:.2f} | {seconds:.2f} |")
