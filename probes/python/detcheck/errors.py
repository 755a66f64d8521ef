import traceback


class TraceError(Exception):
    """Something that cannot be recorded rightly."""


class TraceWarning(UserWarning):
    """Something that is recorded as it happened, and that is probably not what was meant."""


def describe(error: Exception) -> str:
    """In one line. The log gets the traceback of an error that is not ours."""
    if isinstance(error, TraceError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
