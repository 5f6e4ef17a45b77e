"""A run's folder. Each item is one atomic file, so there is no index to lose. See docs/formats.md."""

import errno
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpuxai.core.explanation import Explanation
from gpuxai.io import storage
from gpuxai.io.atomic import atomic_file

FORMAT = 1


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = folder / "run.json"
        self._explanations = folder / "explanations"
        self._failures = folder / "failures"
        self._scratch = folder / ".partial"

    def settings(self) -> dict[str, Any] | None:
        if not self._settings.is_file():
            return None
        try:
            stored = json.loads(self._settings.read_bytes())
            version, settings = int(stored["gpuxai_run"]), dict(stored["settings"])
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
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:  # any other error means a disk without locks
                    if error.errno in (errno.EACCES, errno.EAGAIN):
                        raise BlockingIOError(
                            f"Another run is writing to {str(self.folder)!r}. Wait for it, or use another folder."
                        ) from None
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
            self._write(self._settings, json.dumps({"gpuxai_run": FORMAT, "settings": settings}, indent=1).encode())

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, self._scratch) as file:
            file.write(content)

    def path(self, name: str) -> Path:
        key = _key(name)
        return self._explanations / key[:2] / f"{key}.safetensors"

    def add(self, source: dict[str, Any], explanation: Explanation) -> None:
        self._write(self.path(source["name"]), storage.encode(explanation, source))
        self.forget_failure(source["name"])

    def add_failure(self, name: str, cause: str) -> None:
        self._write(self._failures / f"{_key(name)}.json", json.dumps({"name": name, "cause": cause}).encode())

    def forget_failure(self, name: str) -> None:
        (self._failures / f"{_key(name)}.json").unlink(missing_ok=True)

    def scan(self) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        """Each finished item's source and each failure's cause, by name. Only headers are read."""
        sources, failures = {}, {}
        for path in self._failures.glob("[!.]*.json"):
            try:
                failure = json.loads(path.read_bytes())
                failures[failure["name"]] = failure["cause"]
            except FileNotFoundError:  # a run in progress has just mended it
                continue
            except (ValueError, KeyError, TypeError):
                failures[path.relative_to(self.folder).as_posix()] = "The record of this failure is damaged."
        for path in self._explanations.glob("??/[!.]*.safetensors"):
            try:
                source = storage.read_source(path)
                sources[source["name"]] = source
            except storage.NewerFormatError:
                raise
            except (ValueError, TypeError):
                failures[path.relative_to(self.folder).as_posix()] = (
                    "The saved result is damaged. Run again to redo it."
                )
        failures = {name: cause for name, cause in failures.items() if name not in sources}
        return _in_order(sources), _in_order(failures)


def _in_order(by_name: dict[str, Any]) -> dict[str, Any]:
    """Paths in alphabetical order, and the places of rows by number."""
    return dict(sorted(by_name.items(), key=lambda pair: (len(pair[0]) * pair[0].isdigit(), pair[0])))


def _key(name: str) -> str:
    """Names may be too long for a file, or differ only in case."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
