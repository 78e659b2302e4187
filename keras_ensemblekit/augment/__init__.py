"""Random image augmentation.

`config` validates which transforms are enabled. `sampling` maps uniform random values to each
image's transform parameters, and `ops` applies them: with `keras.ops`, OpenCV or PyTorch. `layers`
selects among those, and `augmenters` adapts any `augmentation=` argument to one interface.
"""
