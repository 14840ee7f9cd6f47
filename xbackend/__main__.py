"""`python -m xbackend`."""

import sys

from xbackend._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
