"""Pretrained networks, built from built-in Keras layers so that a saved model needs only Keras."""
