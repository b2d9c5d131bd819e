"""Write a report's files, and delete those that an earlier report wrote and this one does not."""

import contextlib
import hashlib
import json
from pathlib import Path

INDEX_NAME = ".report-files.json"  # The SHA-256 of each file that the report wrote, by relative path.


def read_index(directory: Path) -> dict[str, str]:
    """A missing or damaged index is empty, so no file is deleted."""
    try:
        index = json.loads((directory / INDEX_NAME).read_bytes())
    except OSError, ValueError:
        return {}
    return index if isinstance(index, dict) else {}


def write_index(directory: Path, index: dict[str, str]) -> None:
    temporary_path = directory / f"{INDEX_NAME}.partial"
    temporary_path.write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    temporary_path.replace(directory / INDEX_NAME)


def delete_if_unmodified(directory: Path, name: str, digest: str) -> None:
    path = directory / name
    if not path.is_file() or not path.resolve().is_relative_to(directory.resolve()):
        return
    if hashlib.sha256(path.read_bytes()).hexdigest() == digest:
        path.unlink()
        with contextlib.suppress(OSError):  # The directory is not empty.
            path.parent.rmdir()


def write_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Make `contents`, which is keyed by relative path, the report in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, digest in read_index(directory).items():
        if name not in contents:
            delete_if_unmodified(directory, name, digest)
    # The index comes first, so that it also covers the files of an interrupted report.
    write_index(directory, {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()})
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
