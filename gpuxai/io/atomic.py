"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse a path that cannot become a file, before any work is spent on its content."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}. Name a file in an existing folder.")


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, or in `scratch` on the same disk, and rename once the bytes are safe."""
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        message = f"Cannot write {str(path)!r}: {error.strerror}. What was saved before is intact."
        raise OSError(error.errno, message) from error
    finally:
        partial.unlink(missing_ok=True)
