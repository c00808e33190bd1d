"""The exceptions that the package raises."""


class CaptureError(RuntimeError):
    """The model does something that cannot become part of a graph."""


class ScheduleMismatch(RuntimeError):
    """The ranks of a group disagree on its collectives."""


class CollectiveError(RuntimeError):
    """A collective cannot be connected or run."""


class UsageError(Exception):
    """A command cannot do what it was asked. It is shown in one line, with no traceback."""
