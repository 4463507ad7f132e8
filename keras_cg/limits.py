"""Budgets for memory and disk. Assign to them before `fit` to change them."""

# Activations kept between the products of one step, and Jacobians kept for a direct solve.
# What does not fit is computed again.
CACHE_BYTES = 2 * 2**30

# Training data kept as tensors on the devices, and a stream's batches kept in memory.
DATA_BYTES = 2**30

# A stream of unknown length that passes either of these is taken to be endless.
STREAM_BYTES = 8 * 2**30
STREAM_BATCHES = 100_000
