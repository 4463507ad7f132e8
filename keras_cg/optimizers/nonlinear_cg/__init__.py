"""Nonlinear conjugate gradient, one optimizer for each β rule."""
