"""Implementations of the transforms, which give equal results for equal random values."""
