"""These tests count what crosses the simulated runtime, so only `make cuda` collects them."""

import os

if "RELUME_TEST_SIMULATOR" not in os.environ:
    collect_ignore_glob = ["*"]
