"""Decoding and resizing of image files. Does not import Keras."""
