"""A save: capture the state, unite the ranks, assign writers, stage, write."""
