"""A folder of numbered checkpoints, built on the public interface."""
