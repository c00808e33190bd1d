"""Passes that merge compute into a collective."""
