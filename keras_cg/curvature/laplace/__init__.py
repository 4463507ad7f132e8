"""The Laplace approximation: error bars, and the evidence for a penalty."""
