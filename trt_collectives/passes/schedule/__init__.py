"""Decides where, how and in which order each collective runs."""
