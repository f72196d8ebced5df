"""TensorFlow's checkpoints: those that relume writes, and those that TensorFlow wrote by itself."""
