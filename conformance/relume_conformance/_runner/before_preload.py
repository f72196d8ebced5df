"""Prepares the process that others are forked from, before it imports a backend."""

import gc

from relume_conformance._harness.disk import stop_waiting_for_syncs

gc.disable()  # Collections find nothing in a framework's imports. `preload` starts them again.
stop_waiting_for_syncs()
