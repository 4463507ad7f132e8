"""Newton steps on all the data, and the linear solvers that find them."""
