"""Reads and edits FX graphs. It holds no rewrite."""
