"""`python -m jax_loader`, the same as `jax-loader`."""

import sys

from jax_loader._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
