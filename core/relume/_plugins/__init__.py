"""What a plugin offers, how it is found, and the events that it hears."""
