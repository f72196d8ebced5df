"""The parts of `relume_integrations.lightning`. Only `private` knows what Lightning hides."""
