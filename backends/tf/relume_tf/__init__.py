"""TensorFlow and Keras for relume. The callback for `fit` is in `relume_tf.keras`."""
