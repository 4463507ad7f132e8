"""The state that `Residuals` saves, so that training resumes exactly."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_cg.optimizers.state import Arrays, Record, State

# Fields of format 2, and their current names.
_RENAMED_FIELDS = {"epochs": "epoch_count", "stale": "epochs_since_min", "best": "min_losses"}


@dataclasses.dataclass
class Plan(Record):
    """All that the next epoch depends on, besides the weights. The dicts are keyed by term name.

    Attributes:
        seed: The seed of every sample.
        epoch_count: The epochs completed.
        is_balanced: False once the terms were found to have no common zero.
        is_causal: False once the problem was found to need no causal weights.
        initial_loss: The balanced loss before the first epoch.
        counts: The points that an epoch fits.
        pool_counts: The fresh points that it evaluates.
        sensitivities: Moving averages of the logarithm of `Pool.sensitivity`.
        min_losses: The mean squares of the epoch with the lowest total.
        epochs_since_min: The epochs completed since that one.
        iterate: The optimizer's flat weights, if the model holds better ones.
        best_checksum: The CRC-32 of those better weights, which detects a user's assignments.
    """

    prefix = "plan"
    seed: int | None = None
    epoch_count: int = 0
    is_balanced: bool = True
    is_causal: bool = True
    initial_loss: float = 0.0
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    pool_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    sensitivities: dict[str, float] = dataclasses.field(default_factory=dict)
    min_losses: dict[str, float] = dataclasses.field(default_factory=dict)
    epochs_since_min: int = 0
    iterate: np.ndarray | None = None
    best_checksum: int = 0

    def create_rng(self, purpose: str) -> np.random.Generator:
        entropy = [self.seed or 0, self.epoch_count, zlib.crc32(purpose.encode())]
        return np.random.default_rng(entropy)

    def to_arrays(self) -> Arrays:
        state = State()
        state.set_record(self)
        return state.to_arrays()

    @staticmethod
    def from_arrays(arrays: Mapping[str, Any]) -> "Plan":
        """The inverse of `to_arrays`. It also reads the keys of format 2."""
        migrated = {}
        for key in arrays.keys():  # noqa: SIM118 (Keras's stores are not iterable.)
            prefix, field, *name = key.split(".", 2)
            migrated[".".join([prefix, _RENAMED_FIELDS.get(field, field), *name])] = arrays[key]
        return State(migrated).get_record(Plan)
