"""The parts of `KFoldTrainer`: its data, its models, and the training of one fold."""
