"""The four parameters of a damped oscillation and their errors, from noisy measurements."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from keras import ops

import keras_cg


class Oscillation(keras.Model):
    def __init__(self, **values):
        super().__init__(dtype="float64")
        self.parameters = [
            self.add_weight((), keras.initializers.Constant(value), name=name)
            for name, value in values.items()
        ]

    def call(self, t):
        amplitude, decay, frequency, phase = self.parameters
        return amplitude * ops.exp(-decay * t) * ops.cos(frequency * t + phase)


# Seconds and volts: the parameters span seven orders of magnitude, and need no scaling.
truth = {"amplitude": 2e-3, "decay": 900.0, "frequency": 12_000.0, "phase": 0.5}
start = {"amplitude": 1e-3, "decay": 2000.0, "frequency": 10_000.0, "phase": 0.0}
t = np.linspace(0, 3e-3, 40)[:, None]
volts = np.asarray(Oscillation(**truth)(t)) + np.random.default_rng(0).normal(0, 2e-4, t.shape)

model = keras_cg.wrap(Oscillation(**start))
model.compile(keras_cg.NewtonCG(), loss="mse")
history = model.fit(t, volts, epochs=100, verbose=0)
print(f"{len(history.epoch)} steps, {model.stop_reason}\ntruth: {truth}\n")

laplace = keras_cg.Laplace(model, t, volts)
laplace.summary()
grid = np.linspace(0, 4e-3, 400)
mean, deviation = (1e3 * part[:, 0] for part in laplace.predict(grid[:, None]))

_, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
axes.plot(1e3 * t, 1e3 * volts, ".", color="0.3", label="measured")
axes.plot(1e3 * grid, 1e3 * Oscillation(**start)(grid), "--", color="0.6", label="start")
axes.plot(1e3 * grid, mean, label="fit")
band = mean - 1.96 * deviation, mean + 1.96 * deviation
axes.fill_between(1e3 * grid, *band, alpha=0.3, label="95% band")
axes.set(xlabel="time (ms)", ylabel="signal (mV)")
axes.legend()
plt.savefig("curve_fit.png", dpi=80)
print("plot: curve_fit.png")
