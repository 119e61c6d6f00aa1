"""These observers record parameters, gradients, buffers, hyperparameters and checkpoints."""
