"""The exception that the commands report without a traceback."""

import contextlib
from collections.abc import Iterator


class UsageError(Exception):
    """An error in the user's arguments, files or environment."""


def require(condition: object, message: str) -> None:
    """Raise UsageError with `message` if `condition` is false."""
    if not condition:
        raise UsageError(message)


@contextlib.contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of any UsageError raised in the block with `location`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{location}: {error}") from error
