"""`python -m llamakv.ray`."""

import sys

from llamakv.cli import main

if __name__ == "__main__":
    sys.exit(main("llamakv.cli.replicas"))
