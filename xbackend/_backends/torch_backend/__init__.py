"""PyTorch. Mirrors chainer_backend file for file."""
