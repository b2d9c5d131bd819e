"""Create a file atomically."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def write_atomically(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file whose content becomes `path` if the block succeeds. Raise FileExistsError if that exists.

    The temporary file has no name, so a killed process leaves nothing behind, and no process has to delete the files
    of another, which may still be running on another node. If `mode` is None, the umask applies.
    """
    with tempfile.TemporaryFile(dir=path.parent) as temporary_file:
        yield temporary_file
        temporary_file.seek(0)
        partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial_path.open("xb") as file:
                shutil.copyfileobj(temporary_file, file)
                file.flush()
                os.fsync(file.fileno())
            if mode is not None:
                partial_path.chmod(mode)
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
            partial_path.rename(path)
        finally:
            partial_path.unlink(missing_ok=True)
