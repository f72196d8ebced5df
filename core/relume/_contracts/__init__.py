"""relume's four rules. Each module states one, and is the only place that decides it."""
