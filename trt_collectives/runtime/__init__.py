"""Communicators, and the agreement between ranks. The only importer of the C++ module."""
