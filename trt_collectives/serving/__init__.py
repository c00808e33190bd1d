"""What compiled causal LMs and pipelines share: how they are built, saved and loaded."""
