"""The versions of stored data, and the readers of older ones."""
