"""The Gauss-Newton matrix: its products, its rows, and approximations of it."""
