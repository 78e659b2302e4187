"""Export a built ensemble to ONNX or LiteRT, and run such a file without Keras."""
