"""Parameter access, conversion between frameworks, and checkpoints."""
