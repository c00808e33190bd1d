"""The versions of stored data, the readers of older ones, and safe writing and reading of files."""
