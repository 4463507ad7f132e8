"""Mathematics on vectors and functions, with no knowledge of models or data."""
