"""Removes work around the collectives, and collectives themselves."""
