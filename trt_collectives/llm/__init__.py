"""``compile_causal_lm``. Only ``entry.py`` may be imported without transformers."""
