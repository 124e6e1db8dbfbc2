import sys

from lit_adapt.cli import main

if __name__ == "__main__":
    sys.exit(main())
