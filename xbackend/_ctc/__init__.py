"""CTC for every backend: arguments, loss, decoding and alignment."""
