"""The fixed inputs of the clauses. The generated ones are public, in `strategies`."""
