"""The augmentation layers."""
