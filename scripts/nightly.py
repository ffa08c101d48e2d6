#!/usr/bin/env python3
"""Run the jobs in a configuration file, as `pdd-stream nightly` does. See docs/tasks/nightly.md."""

import sys

from pdd_stream.cli import main

if __name__ == "__main__":
    sys.exit(main(["nightly", *sys.argv[1:]]))
