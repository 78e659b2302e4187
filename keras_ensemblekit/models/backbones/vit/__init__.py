"""Vision transformers: DINOv2, ViT and SigLIP, from `transformers` checkpoints."""
