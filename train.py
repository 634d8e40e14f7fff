"""Train a classifier, then explain and score it. The same as `shapeval train`."""

import sys

from shapeval.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
