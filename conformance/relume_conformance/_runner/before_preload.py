"""Stops collections, which find nothing in a framework's imports. `preload` starts them again."""

import gc

gc.disable()
