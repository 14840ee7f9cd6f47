"""Bare NumPy and CuPy arrays: no models and no training."""
