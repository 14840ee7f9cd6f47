"""The folder that `xbackend run` puts on PYTHONPATH. It must hold nothing else to import."""
