class TraceError(Exception):
    """Something that cannot be recorded rightly."""


class TraceWarning(UserWarning):
    """Something that is recorded as it happened, and that is probably not what was meant."""
