"""What a clause runs on: its subject, its trial, the comparison, and other processes."""
