"""CTC on raw buffers. Knows no framework."""
