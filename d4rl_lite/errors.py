"""The package's exception, warnings and informational messages."""

import contextlib
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextvars import ContextVar
from tokenize import TokenError

# Exceptions that h5py, zipfile, NumPy and Minari raise on a corrupt file. A corrupt header can name any compression.
READ_ERRORS: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, EOFError, RuntimeError, TokenError)
READ_ERRORS += (zipfile.BadZipFile, zlib.error, lzma.LZMAError, ZstdError)

RECORDED_WARNINGS: ContextVar[list[str]] = ContextVar("recorded_warnings")


class DatasetError(ValueError):
    """Invalid input or a failed download. The message is complete: print it without a traceback."""


@contextlib.contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Re-raise any error in reading a dataset as a DatasetError whose message starts with `source`."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{source}: {error}") from None
    except MemoryError as error:
        raise DatasetError(f"{source}: The data does not fit in memory. {error}") from error
    except PermissionError as error:
        raise DatasetError(f"{source}: No permission to read it.") from error
    except READ_ERRORS as error:
        raise DatasetError(f"{source}: Cannot be read: truncated, corrupt or of another format ({error}).") from error


def cite_conversion(name: str) -> str:
    """Return the sentence that refers an error's reader to the documented conversion `name`."""
    return f'See "{name}" in docs/datasets.md#conversions.'


@contextlib.contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Yield a list that receives each message passed to `log_warning` inside the block."""
    messages: list[str] = []
    with RECORDED_WARNINGS.set(messages):
        yield messages


def log_warning(message: str) -> None:
    """Report a probable fault in the data. Runs store these messages."""
    RECORDED_WARNINGS.get([]).append(message)
    print(f"warning: {message}", file=sys.stderr)


def log_info(message: str) -> None:
    """Print a message that implies no fault in the data."""
    print(message, file=sys.stderr)
