"""PyTorch itself. Nothing here knows of training."""
