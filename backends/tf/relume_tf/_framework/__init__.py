"""Describes the live objects of TensorFlow, Keras and tf_keras to the core."""
