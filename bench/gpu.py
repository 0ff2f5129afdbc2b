"""`python -m volery.bench.gpu` is `volery bench gpu` for a machine with neither Ray nor gRPC."""

import argparse
import sys

from volery.bench.suites.gpu import suite

if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=suite.__doc__)
    suite.add_flags(flags)
    sys.exit(suite.run(flags.parse_args()))
