"""Methods that learn the curvature from gradients."""
