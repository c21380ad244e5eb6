"""`python -m mindrec`, the same as `mindrec`."""

import sys

from mindrec.cli import main

if __name__ == "__main__":
    sys.exit(main())
