import sys

from lit_tidegsa.cli import main

if __name__ == "__main__":
    sys.exit(main())
