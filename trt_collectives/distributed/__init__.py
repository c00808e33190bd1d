"""What the ranks of a group tell each other, through the c10d store."""
