from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
RELEASE = TESTS / "compatibility" / "release_0_1"
FOLDERS = "bench", "client", "cluster", "common", "kernels", "protos", "router", "workers"
