"""Metrics and confidence intervals on `y_true, y_pred` arrays."""
