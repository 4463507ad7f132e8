"""One network learns a projectile's range and its height, each with a loss of its own."""

import keras
import numpy as np
from keras import layers

import keras_cg

keras.utils.set_random_seed(0)
launches = np.random.default_rng(0).uniform([0.5, 0], [1.5, np.pi / 2], (1000, 2))
speed, angle = launches.T
targets = {"range": speed**2 * np.sin(2 * angle), "height": (speed * np.sin(angle)) ** 2 / 2}

inputs = keras.Input((2,))
hidden = layers.Dense(16, "tanh")(layers.Dense(16, "tanh")(inputs))
heads = {name: layers.Dense(1, name=name)(hidden) for name in targets}

model = keras_cg.wrap(keras.Model(inputs, heads))
model.compile(
    keras_cg.NewtonCG(),
    loss={"range": "mse", "height": "huber"},
    loss_weights={"range": 1.0, "height": 4.0},
    metrics={"range": "mae", "height": "mae"},
)
history = model.fit(launches, targets, epochs=100, validation_split=0.2, verbose=2).history
for name in targets:
    print(f"validation error of {name}: {history[f'val_{name}_mae'][-1]:.1e}")
