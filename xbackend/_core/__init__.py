"""Devices, containers, the backend protocols and their lazy registry. Imports no framework."""
