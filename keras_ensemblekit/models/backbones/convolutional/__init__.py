"""Convolutional networks: ResNet, DenseNet, EfficientNet and MobileNetV3, from timm checkpoints."""
