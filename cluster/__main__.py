"""`python -m volery.cluster` is the `volery` command."""

import sys

from volery.cluster.cli import main

sys.exit(main())
