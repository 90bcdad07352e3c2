"""`python -m llamakv` is the `llamakv` command."""

import sys

from llamakv.cli import main

if __name__ == "__main__":
    sys.exit(main())
