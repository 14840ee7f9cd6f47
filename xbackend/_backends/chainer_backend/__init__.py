"""Chainer. Mirrors torch_backend file for file."""
