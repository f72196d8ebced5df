"""The private way to seed a device that has not started."""

from collections.abc import Callable
from typing import Any


def after_seeding(backend: Any, action: Callable[[], None]) -> None:
    """Run an action now if the device is initialised, and otherwise as its last seeding."""
    backend._lazy_call(action, seed=True)
