"""The doctor and the command line."""
