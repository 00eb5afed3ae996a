import sys

from graphser.cli import main

if __name__ == "__main__":
    sys.exit(main())
