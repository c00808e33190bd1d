"""Graph rewrites, one in each file. ``pipeline`` lists them in order."""
