"""A run's folder. Each item is one atomic file, so there is no index to lose. See docs/formats.md."""

import errno
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gpuxai.core.explanation import Explanation
from gpuxai.io import storage
from gpuxai.io.atomic import atomic_file

FORMAT = 1
_KEY_LENGTH = 32  # hexadecimal digits in an item's file name


class Store:
    """Reads and writes the settings, explanations and failures of one run, by item name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = folder / "run.json"
        self._explanations = folder / "explanations"
        self._failures = folder / "failures"
        self._scratch = folder / ".partial"

    def settings(self) -> dict[str, Any] | None:
        """Those that the run was begun with, or None if the folder holds no run."""
        if not self._settings.is_file():
            return None
        try:
            stored = json.loads(self._settings.read_bytes())
            version = int(stored["gpuxai_run"])
            settings = dict(stored["settings"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{str(self._settings)!r} is not the file that gpuxai wrote. Restore it, or use another folder."
            ) from None
        storage.check_format(version, FORMAT, self._settings)
        return settings

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system drops the lock when this process dies, so a kill leaves none behind."""
        if self.folder.is_file():
            raise NotADirectoryError(f"{str(self.folder)!r} is a file. Name a folder for the results.")
        self._scratch.mkdir(parents=True, exist_ok=True)
        with (self._scratch / "lock").open("ab") as file:
            if not _try_lock(file):
                raise BlockingIOError(
                    f"Another run is writing to {str(self.folder)!r}. Wait for it, or use another folder."
                )
            yield

    def begin(self, settings: dict[str, Any] | None) -> None:
        """Make the folder ready for writing, and record the settings if they are given."""
        if not self._settings.exists() and (self._explanations.exists() or self._failures.exists()):
            raise ValueError(
                f"{str(self.folder)!r} holds 'explanations' or 'failures' but no run.json, so they cannot be "
                "resumed. Restore that file, or use another folder."
            )
        for leftover in self._scratch.glob(".*.partial"):
            leftover.unlink(missing_ok=True)
        if settings is not None:
            content = json.dumps({"gpuxai_run": FORMAT, "settings": settings}, indent=1)
            self._write(self._settings, content.encode())

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, self._scratch) as file:
            file.write(content)

    def path(self, name: str) -> Path:
        """Of an item's explanation. Subfolders keep any one folder from growing too large."""
        key = _key(name)
        return self._explanations / key[:2] / f"{key}.safetensors"

    def add(self, source: dict[str, Any], explanation: Explanation) -> None:
        self._write(self.path(source["name"]), storage.encode(explanation, source))
        self.forget_failure(source["name"])

    def _failure_path(self, name: str) -> Path:
        return self._failures / f"{_key(name)}.json"

    def add_failure(self, name: str, cause: str) -> None:
        self._write(self._failure_path(name), json.dumps({"name": name, "cause": cause}).encode())

    def forget_failure(self, name: str) -> None:
        self._failure_path(name).unlink(missing_ok=True)

    def scan(self) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        """Each finished item's source and each failure's cause, by name. Only headers are read.

        A damaged file cannot tell its item's name, so it is a failure under its own path.
        """
        failures = self._scan_failures()
        sources = {}
        for path in self._explanations.glob("??/[!.]*.safetensors"):
            try:
                source = storage.read_source(path)
                sources[source["name"]] = source
            except storage.NewerFormatError:
                raise
            except (ValueError, TypeError):
                failures[self._relative(path)] = "The saved result is damaged. Run again to redo it."
        failures = {name: cause for name, cause in failures.items() if name not in sources}
        return _in_order(sources), _in_order(failures)

    def _scan_failures(self) -> dict[str, str]:
        failures = {}
        for path in self._failures.glob("[!.]*.json"):
            try:
                failure = json.loads(path.read_bytes())
                failures[failure["name"]] = failure["cause"]
            except FileNotFoundError:  # a run in progress has just redone the item
                continue
            except (ValueError, KeyError, TypeError):
                failures[self._relative(path)] = "The record of this failure is damaged."
        return failures

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _try_lock(file: BinaryIO) -> bool:
    """False only if another process holds the lock. On Windows, or a disk without locks, a run goes on unlocked."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _in_order(by_name: dict[str, Any]) -> dict[str, Any]:
    """Paths in alphabetical order, then the indices of rows by number."""

    def sort_key(name: str) -> tuple[int, str]:
        n_digits = len(name) if name.isdigit() else 0
        return n_digits, name

    return {name: by_name[name] for name in sorted(by_name, key=sort_key)}


def _key(name: str) -> str:
    """An item's file name. It is a hash, as names may be too long for a file, or differ only in case."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_KEY_LENGTH]
