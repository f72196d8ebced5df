"""A restore: read the options, match the target, reach a verdict, apply the plan."""
