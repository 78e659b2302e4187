"""Sampling of transform parameters, with formulas that run on NumPy and on `keras.ops`."""
