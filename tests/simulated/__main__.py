"""`python -m tests.simulated ARGUMENTS` is the graphjson command on the simulated device."""

import sys

from graphjson._cli.main import main
from tests.simulated import install

install()  # outside the guard, since a worker process imports this module too

if __name__ == "__main__":
    sys.exit(main())
