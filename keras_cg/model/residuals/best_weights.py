"""Between epochs the model holds the best weights so far, and the plan holds the latest iterate."""

import math
import zlib

import numpy as np

from keras_cg.model.residuals.bound_term import BoundTerm
from keras_cg.network.weights import Layout

# γ, over the number of kernel entries or of measurements, whichever is smaller.
_GAMMA_FRACTION = 0.25


def compute_checksum(weights: np.ndarray) -> int:
    return zlib.crc32(weights.tobytes())


def compute_occam_factor(layout: Layout, weights: np.ndarray, terms: list[BoundTerm]) -> float:
    """The factor on the loss that charges a network for fitting the noise in n measurements.

    With the noise and a Gaussian prior on the kernels W at their most probable scales, the negative
    log posterior is n log loss + γ log ‖W‖², up to constants (MacKay, 1992). Noise can be fitted
    only with larger weights, for a small decrease of the loss. The factor is 1 for a formula or a
    linear model, which has at most one kernel.
    """
    count = sum(len(t.arrays[0]) * t.width for t in terms if t.arrays and t.is_measured)
    is_kernel = [len(v.shape) > 1 and math.prod(v.shape) > 1 for v in layout.variables]
    if not count or sum(is_kernel) < 2:
        return 1.0
    kernels = weights[np.repeat(is_kernel, layout.sizes)]
    return float(kernels @ kernels) ** (_GAMMA_FRACTION * min(1, kernels.size / count))
