"""Predictions, their metrics, ensemble weights and postprocessors. Imports no Keras."""
