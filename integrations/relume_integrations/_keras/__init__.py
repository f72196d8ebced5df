"""The parts of `relume_integrations.keras`. Only `private` knows what Keras hides."""
