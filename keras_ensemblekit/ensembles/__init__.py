"""Combine trained models into one model."""
