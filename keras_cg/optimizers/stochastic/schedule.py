"""How the rate falls and the batch size grows."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from keras_cg.optimizers.state import Record
from keras_cg.optimizers.stochastic.tuning import Tuning


class BatchSizes(NamedTuple):
    """Initial, efficient and maximum batch sizes. Every batch is `first` times a power of two."""

    first: int
    efficient: int  # The smallest whose gradient outweighs the rest of a step.
    maximum: int
    handover: float  # The stochastic phase ends when the scheduled size exceeds this.


class Rates(NamedTuple):
    """The scalars that the schedule sets for one step. They reach the device as one vector."""

    scale: Any  # The factor on η.
    min_rate: Any
    polyak_multiple: Any  # η is at most this times Polyak's step.
    inverse_size: Any  # 1 / the batch size.
    l2: Any
    # The weight of this step in each running mean.
    average: Any
    round: Any
    scalars: Any
    spread: Any
    squares: Any
    factors: Any  # 0 skips their update.
    gain_momentum: Any
    gain_squares: Any


@dataclasses.dataclass
class Schedule(Record):
    prefix = "schedule"
    steps: int = 0
    examples: float = 0
    epochs: int = 0
    epoch_size: int = 0  # The examples in the latest complete epoch.
    halvings: int = 0  # Of the rate, after epochs that gained little.
    steps_since_restart: int = 0  # Since the iterate was last copied from the model.
    steps_since_reset: int = 0  # Since then, or since a callback last set the weights.
    next_refresh: int = 1  # The value of `steps_since_restart` at which the bases are due.
    loss_scale: float = 1.0  # It falls when float16 derivatives overflow.
    value: float | None = None  # The objective on the sample, after the latest epoch.
    mean_loss: float = math.inf  # Of the latest epoch's batches.
    loss_spread: float = 0.0  # The standard deviation of one example's loss.
    average_weight: float = 1.0  # Of the average in the model's weights. The iterate has the rest.
    lacks_curvature: bool = False  # Newton-CG failed for want of a second derivative.

    def get_batch_size(self, sizes: BatchSizes, tuning: Tuning) -> int:
        """The scheduled size, before `sizes.maximum` limits it."""
        doublings = int(math.log2(1 + self.steps / tuning.growth_steps) / 2)
        catching_up = sizes.first << min(self.steps // tuning.catch_up_steps, 40)
        return max(sizes.first << doublings, min(catching_up, sizes.efficient)) << self.halvings

    def plan_round(
        self, batch_size: float, cooldown: np.ndarray, multiplier: Any, l2: float, tuning: Tuning
    ) -> np.ndarray:
        """Count the steps of one round, and return a row of `Rates` for each.

        Args:
            batch_size: The mean number of examples in a batch.
            cooldown: For each step, how far the final decay has gone, from 0 to 1.
            multiplier: The user's learning rate, for each step or for all.
            l2: The optimizer's penalty.
            tuning: The constants.
        """
        offsets = np.arange(1, len(cooldown) + 1)
        steps, since_restart = self.steps + offsets, self.steps_since_restart + offsets
        batches = self.examples / batch_size + offsets
        self.steps, self.steps_since_restart = int(steps[-1]), int(since_restart[-1])
        self.steps_since_reset += len(offsets)
        self.examples += batch_size * len(offsets)
        self.average_weight = 1 - (1 - tuning.final_average_weight) * float(cooldown[-1])

        def weigh(decay: Any) -> np.ndarray:
            """A plain mean at first, which corrects the bias, and an exponential one later."""
            return np.maximum(1 / since_restart, 1 - decay)

        scale = np.minimum(1, since_restart / tuning.warmup_steps) * 0.5**self.halvings
        scale *= (1 - (1 - tuning.final_rate_fraction) * cooldown) * multiplier
        window = np.interp(cooldown, (0, 1), tuning.average_windows)
        period = np.where(since_restart <= tuning.max_round_steps, 1, tuning.factors_period)
        differences = np.maximum(since_restart - 1, 1)
        rates = Rates(
            scale=scale / np.sqrt(1 + steps / tuning.decay_steps),
            min_rate=tuning.initial_rate / steps,
            polyak_multiple=tuning.max_polyak_multiple
            * np.minimum(1, since_restart / tuning.polyak_warmup_steps),
            inverse_size=1 / batch_size,
            l2=l2,
            average=window / (batches + window - 1),
            round=1 / offsets,
            scalars=weigh(tuning.scalars_decay),
            spread=np.maximum(1 / differences, 1 - tuning.squares_decay) * (since_restart > 1),
            squares=weigh(tuning.squares_decay),
            factors=weigh(tuning.factors_decay**period) * (since_restart % period == 0),
            gain_momentum=weigh(tuning.gain_decays[0]),
            gain_squares=weigh(tuning.gain_decays[1]),
        )
        return np.stack(np.broadcast_arrays(*rates), axis=1)

    def plan_refresh(self, affordable_period: int) -> None:
        """The first refreshes come sooner than is affordable: the weights change fastest then."""
        steps = self.steps_since_restart
        self.next_refresh = steps + min(steps, max(16, affordable_period) + steps // 16)

    def restart(self) -> None:
        self.steps_since_restart, self.steps_since_reset, self.next_refresh = 0, 0, 1

    def halve_rate(self) -> None:
        self.halvings = min(self.halvings + 1, 40)

    def end_epoch(
        self, gain: float, mean_loss: float, predicted_decrease: float, size: int, tuning: Tuning
    ) -> None:
        """Halve the rate if gradient noise holds the objective up. `gain` is on the sample."""
        gain = max(gain, self.mean_loss - mean_loss)
        is_slow = not gain > min(
            tuning.min_relative_gain * self.loss_spread, predicted_decrease / 10
        )
        # A rate that fell faster than 1 / epochs would stop short of the minimum.
        if is_slow and 0.5**self.halvings * self.examples / size > 1 / 16:
            self.halve_rate()
        self.epochs, self.epoch_size, self.mean_loss = self.epochs + 1, size, mean_loss
