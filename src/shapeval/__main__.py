"""The entry point of ``python -m shapeval``."""

import os
import sys

if __name__ == "__main__":
    # python -m puts the working directory first, where its files would replace the libraries that are imported next.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
        del sys.path[0]

    from shapeval.cli import main

    main()
