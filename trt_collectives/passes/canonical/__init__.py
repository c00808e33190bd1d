"""After these passes every collective is an opaque op, as the model issues it."""
