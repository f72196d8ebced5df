"""A folder of numbered checkpoints. It uses nothing of the core that a user could not."""

from relume._run.run import Run

__all__ = ["Run"]
