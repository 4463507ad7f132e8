"""Exact or spectral solutions. Each maps a row for each point to a row of values.

A parameter `xp` is NumPy, or `keras.ops` where a term uses the solution as its boundary values.
"""

from typing import Any

import numpy as np

VISCOSITY = 0.01 / np.pi
DIFFUSIVITY = 0.1
REYNOLDS = 20
KS_COEFFICIENTS = 100 / 16, 100 / 16**2, 100 / 16**4  # Of u u_x, u_xx and u_xxxx.


def compute_burgers(points: np.ndarray) -> np.ndarray:
    """Cole and Hopf's integral, by the trapezoidal rule, which converges spectrally here."""
    x, t = points[:, :1], points[:, 1:]
    z = np.linspace(-12, 12, 601)
    angle = np.pi * (x - np.sqrt(4 * VISCOSITY * t) * z)
    kernel = np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY) - z**2)
    return -(np.sin(angle) * kernel).sum(1, keepdims=True) / kernel.sum(1, keepdims=True)


def compute_allen_cahn(
    points: np.ndarray, node_count: int = 4000, step_count: int = 5000
) -> np.ndarray:
    """Strang splitting, with the diffusion exact in Fourier space and the reaction in closed form.

    Each point is moved to the nearest node, in x and in t.
    """
    x, dt = np.linspace(-1, 1, node_count, endpoint=False), 1 / step_count
    decay = np.exp(-1e-4 * (np.pi * np.arange(node_count // 2 + 1)) ** 2 * dt)
    indices = np.rint((points[:, 0] + 1) / 2 * node_count).astype(int) % node_count
    steps = np.rint(points[:, 1] * step_count)

    def apply_half_reaction(u: np.ndarray) -> np.ndarray:
        return u / np.sqrt(u**2 + (1 - u**2) * np.exp(-5 * dt))

    u, values = x**2 * np.cos(np.pi * x), np.empty(len(points))
    for step in range(int(steps.max()) + 1):
        is_current = steps == step
        values[is_current] = u[indices[is_current]]
        u = apply_half_reaction(np.fft.irfft(decay * np.fft.rfft(apply_half_reaction(u))))
    return values[:, None]


def compute_kuramoto_sivashinsky(
    points: np.ndarray, node_count: int = 512, dt: float = 5e-5
) -> np.ndarray:
    """Fourier modes, with integrating-factor Runge-Kutta steps. Times are rounded to `dt`."""
    advection, diffusion, hyperdiffusion = KS_COEFFICIENTS
    x, k = np.linspace(0, 2 * np.pi, node_count, endpoint=False), np.arange(node_count // 2 + 1)
    half = np.exp(dt / 2 * (diffusion * k**2 - hyperdiffusion * k**4))
    steps = np.rint(points[:, 1] / dt)

    def compute_increment(modes: np.ndarray) -> np.ndarray:
        return -0.5j * dt * advection * k * np.fft.rfft(np.fft.irfft(modes) ** 2)

    modes, values = np.fft.rfft(np.cos(x) * (1 + np.sin(x))), np.empty(len(points))
    for step in range(int(steps.max()) + 1):
        is_current = steps == step
        waves = np.exp(1j * points[is_current, :1] * k) * np.where(k > 0, 2, 1)
        values[is_current] = (waves @ modes).real / node_count
        a = compute_increment(modes)
        b = compute_increment(half * (modes + a / 2))
        c = compute_increment(half * modes + b / 2)
        d = compute_increment(half * (half * modes + c))
        modes = half**2 * (modes + a / 6) + half * (b + c) / 3 + d / 6
    return values[:, None]


def compute_helmholtz(points: Any, xp: Any = np) -> Any:
    return xp.sin(np.pi * points[:, :1]) * xp.sin(4 * np.pi * points[:, 1:])


def compute_wave(points: Any, xp: Any = np) -> Any:
    x, t = np.pi * points[:, :1], np.pi * points[:, 1:]
    return xp.sin(x) * xp.cos(2 * t) + 0.5 * xp.sin(4 * x) * xp.cos(8 * t)


def compute_kovasznay(points: Any, xp: Any = np) -> Any:
    """The two velocities and the pressure."""
    rate = REYNOLDS / 2 - (REYNOLDS**2 / 4 + 4 * np.pi**2) ** 0.5
    decay, y = xp.exp(rate * points[:, :1]), 2 * np.pi * points[:, 1:]
    v = rate / (2 * np.pi) * decay * xp.sin(y)
    return xp.concatenate([1 - decay * xp.cos(y), v, (1 - decay**2) / 2], axis=1)


def compute_poisson(points: Any, xp: Any = np) -> Any:
    return xp.sum(xp.cos(np.pi * points), axis=1, keepdims=True)


def compute_heat(points: np.ndarray) -> np.ndarray:
    x, t = np.pi * points[:, :1], DIFFUSIVITY * np.pi**2 * points[:, 1:]
    return np.exp(-t) * np.sin(x) + 0.5 * np.exp(-9 * t) * np.sin(3 * x)
