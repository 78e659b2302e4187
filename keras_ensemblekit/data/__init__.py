"""Images as users bring them: listing, decoding, duplicates and folds. No Keras."""
