"""The CTC loss and its gradient: on the CPU, in NumPy and in CUDA."""
