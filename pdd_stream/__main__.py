"""`python -m pdd_stream` is the `pdd-stream` command."""

import sys

from pdd_stream.cli import main

if __name__ == "__main__":
    sys.exit(main())
