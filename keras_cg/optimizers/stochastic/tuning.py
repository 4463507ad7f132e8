"""The constants of the stochastic method. docs/stochastic.md has the formulas that use them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    # The rate η, as a function of Polyak's step p.
    rate: float = 0.2  # At p = reference_polyak.
    reference_polyak: float = 0.03
    polyak_power: float = 0.125
    max_rate: float = 0.6
    max_polyak_multiple: float = 8
    polyak_warmup_steps: int = 20  # Steps that are too long would raise σ, and with it p.
    max_element_factor: float = 4  # On σ, for a loss that averages over positions.
    initial_rate: float = 0.002  # The lower bound at step t is this / t, while p is unknown.

    # The schedule.
    warmup_steps: int = 5
    decay_steps: float = 200
    cooldown_fraction: float = 0.6  # Of the horizon.
    final_rate_fraction: float = 0.3
    average_windows: tuple[float, float] = (8, 16)  # Before and after the cooldown.
    final_average_weight: float = 0.6
    min_relative_gain: float = 0.002  # An epoch that gains less of the loss spread halves η.

    # The update of one matrix.
    momentum: float = 0.75
    update_rms: float = 0.25
    normalization_power: float = 0.6
    min_matrix_norm: float = 1.3  # Over the square root of the shorter side.
    min_row_norm: float = 0.3  # Of a table.
    vector_scale: float = 0.16
    gain_rate: float = 0.09  # Over η.
    max_gradient_ratio: float = 1.5  # To the running mean of the gradient's norm.

    # The decay of each running mean.
    squares_decay: float = 0.94
    factors_decay: float = 0.95
    scalars_decay: float = 0.9
    gain_decays: tuple[float, float] = (0.9, 0.95)
    factors_period: int = 3  # Steps between two gradients that enter the factors.

    # Batch sizes.
    min_batch_size: int = 16
    max_first_batch_size: int = 1024
    max_paired_batch_size: int = 128  # Up to this size, two cores each take half of a batch.
    coupled_batch_size: int = 32  # Keras's default.
    first_batch_count: int = 32  # In an epoch, if the batches can be that small.
    min_batch_count: int = 8  # In an epoch, once the batches have grown.
    growth_steps: float = 300
    catch_up_steps: int = 64  # Between the doublings of a batch that is too small to be efficient.

    # Budgets, as fractions of the cost of a step.
    rotation_budget: float = 0.25
    orthogonalization_budget: float = 0.4
    refresh_budget: float = 0.1
    max_round_steps: int = 32

    # XLA on TensorFlow's CPU.
    min_fused_call_count: int = 16  # Of layers, in one forward pass.
    min_fused_cost: float = 6e11  # The multiplications of a whole run.
    unfused_cost: float = 5e10  # Those of its start. A compilation takes about as long.


TUNING = Tuning()
