"""Continues a run of format 1 or 2, whose records hold vectors of the variables' own values.

The conversion needs the model, so it runs before the first step and not when the file is loaded.
"""

import dataclasses

import numpy as np

from keras_cg.curvature.factors import Factors
from keras_cg.network.layer_scaling import LayerScaling
from keras_cg.objective.objective import Objective
from keras_cg.optimizers.state import Record, State

_POSITION_KEYS = ("stochastic.path.position", "stochastic.path.mean")
# The power of a weight's scale that converts each saved vector to standardised coordinates.
_EXPONENTS = {
    **dict.fromkeys(_POSITION_KEYS, -1),
    **dict.fromkeys(("stochastic.path.velocity", "cg.step", "direct.start_sizes"), -1),
    "scales.sqrt_hessian_diagonal": 1,
    **dict.fromkeys(("direct.scales", "kfac.diagonal"), 2),
}


@dataclasses.dataclass
class TargetUnits(Record):
    """Format 2's scales of the output layers."""

    prefix = "units"
    spreads: np.ndarray | None = None  # The targets' standard deviations.
    sizes: np.ndarray | None = None  # Each variable's scale.
    is_centre: np.ndarray | None = None  # For each variable, whether it is an output layer's bias.


def convert_saved_state(state: State, objective: Objective) -> tuple[State, list[LayerScaling]]:
    """The scalings that the run had, of output layers only, and its state in those coordinates."""
    units, layout, term = state.get_record(TargetUnits), objective.layout, objective.terms[0]
    state.reset_record(TargetUnits)
    if units.sizes is None or units.is_centre is None:
        return state, []
    scalings, offsets = [], np.zeros(layout.size)
    for index in np.flatnonzero(units.is_centre).tolist():
        mean = layout.variables[index].numpy().astype("float64") * layout.can_shift(index)
        offsets[layout.slices[index]] = mean.ravel()
        scale = units.sizes[index : index + 1]
        scalings.append(LayerScaling(index - 1, index, output_mean=mean, output_scale=scale))

    arrays, scales = state.to_arrays(), np.repeat(units.sizes, layout.sizes)
    for key in arrays.keys() & _EXPONENTS.keys():
        value = arrays[key] - offsets if key in _POSITION_KEYS else arrays[key]
        arrays[key] = (value * scales ** _EXPONENTS[key]).astype(arrays[key].dtype)
    for index, linear in enumerate(Factors(term.network, term.traits, term.mode).linears):
        key = f"kfac.factors.{2 * index + 1}"  # The second moment of the output derivatives.
        if key in arrays:
            arrays[key] = (
                arrays[key] * units.sizes[layout.get_index(linear.layer.kernel)].item() ** 2
            )
    return State(arrays), scalings
