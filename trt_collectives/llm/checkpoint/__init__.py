"""Loads one rank's shard of a Hugging Face checkpoint, quantized or not. ``loading.py`` is the way in."""
