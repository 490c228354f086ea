"""`python -m hotroute.ep` compiles the library, for an installation that had no C compiler, and prints its path."""

import sys

from hotroute import __version__
from hotroute.runtime.native.library import PROVIDER

try:
    PROVIDER.compile(__version__)
except OSError as error:
    sys.exit(f"Cannot build {PROVIDER.path}: {error}")
print(PROVIDER.path)
