"""How two checkpoints differ, in structure and in values."""
