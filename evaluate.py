"""Explain a model on a dataset, score the maps and rank the methods. The same as `shapeval evaluate`."""

import sys

from shapeval.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
