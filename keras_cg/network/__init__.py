"""A Keras model as a pure function of its weights and one chunk of data."""
