"""Another name for `relume_integrations.lightning`."""

from relume_integrations.lightning import RelumeCheckpointIO

__all__ = ["RelumeCheckpointIO"]
