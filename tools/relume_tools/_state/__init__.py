"""What all the work shares: names, trees, arrays and files of a saved state."""
