"""Networks: the built-in ones, pretrained ones, and loading and running any model."""
