"""Another name for `relume_integrations.keras`."""

from relume_integrations.keras import RunCallback

__all__ = ["RunCallback"]
