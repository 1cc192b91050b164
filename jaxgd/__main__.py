"""`python -m jaxgd` is the `jaxgd` command."""

import sys

from jaxgd.cli import main

if __name__ == "__main__":
    sys.exit(main())
