"""General utilities. Importing them does not import Keras."""
