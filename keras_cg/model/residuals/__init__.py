"""`Residuals`: a loss made of terms, each on points of its own, which the solver draws."""
