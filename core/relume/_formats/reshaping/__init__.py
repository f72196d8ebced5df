"""Arrays that are made of saved leaves: `Source` as the user writes it, and how it is read."""
