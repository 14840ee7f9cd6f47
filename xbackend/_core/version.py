"""The release that is running."""

import functools
from importlib import metadata


@functools.cache
def name_and_version() -> str:
    """Such as "xbackend 0.2.0". A checkout that is not installed has no version."""
    try:
        return f"xbackend {metadata.version('xbackend')}"
    except metadata.PackageNotFoundError:
        return "xbackend (not installed)"
