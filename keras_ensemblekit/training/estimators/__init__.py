"""Estimators, which fit one model on one fold."""
