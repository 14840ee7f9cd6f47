"""Launching, batches and the update policy."""
