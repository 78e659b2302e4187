"""Detect the input convention and the class order of external models."""
