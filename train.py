"""The same as `lit-adapt train`."""

import sys

from lit_adapt.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
