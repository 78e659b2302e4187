"""Train folds in parallel processes. Importing this package must not import Keras."""
