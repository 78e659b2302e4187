"""Steps that are fitted to out-of-fold predictions, and applied to new predictions."""
