"""``explain`` and its report."""
