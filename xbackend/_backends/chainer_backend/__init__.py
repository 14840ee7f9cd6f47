"""Chainer. backend.py lists the modules that fill in the protocols."""
