"""The files of TensorFlow and Keras. `specs` declares them, and imports neither library."""
