"""Repeat the PDD paper's experiments; docs/quality.md gets the Shuttle table and the plots.

PDD_STREAM_DATA=folder python benchmarks/paper.py [EXPERIMENT ...]
"""

import argparse
import time
import warnings

import pages
import workloads  # first, because it sets Numba's cache folder
from reproduction import accuracy, speed
from threadpoolctl import threadpool_limits

import pdd_stream as ps

EXPERIMENTS = {
    "shuttle": speed.shuttle,
    "auc": accuracy.auc_table,
    "size": accuracy.size_against_k,
    "noise": accuracy.noise,
    "arcene": accuracy.arcene,
    "scaling": speed.scaling,
    "covertype": speed.covertype,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; by default all")
    names = parser.parse_args().names or list(EXPERIMENTS)
    if unknown := set(names) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {unknown.pop()}")
    # A curve starts at a theta that accepts nothing, and the paper scales no column.
    warnings.simplefilter("ignore", ps.DataWarning)
    with threadpool_limits(1):
        for name in names:
            started = time.process_time()
            print(result := EXPERIMENTS[name]())
            if name == "shuttle":
                pages.fill(workloads.ROOT / "docs" / "quality.md", name, result)
            print(f"{name} took {time.process_time() - started:.0f} CPU seconds.\n", flush=True)


if __name__ == "__main__":
    main()
