"""`python -m mindrec.train`, the same as `mindrec train`."""

import sys

from mindrec.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
