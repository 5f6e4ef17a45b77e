"""Reading a run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuxai.core.explanation import Explanation
from gpuxai.core.extras import import_extra
from gpuxai.io import storage
from gpuxai.runs.store import Store
from gpuxai.runs.summary import Row


class Run(Mapping[str, Explanation]):
    """A run's explanations by item name, as they stood when it was opened. Each is read when asked for.

    Attributes:
        folder: where the run is kept.
        settings: the method and options that it was made with.
        failures: the cause of each failure, by item name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._store = Store(folder.absolute())
        settings = self._store.settings()
        if settings is None:
            raise FileNotFoundError(
                f"{str(folder)!r} holds no run: it has no run.json. Give the --out of `gpuxai run`."
            )
        self.settings = settings
        sources, self.failures = self._store.scan()
        self._names = dict.fromkeys(sources)  # a set that keeps its order

    def __getitem__(self, name: str) -> Explanation:
        if name in self._names:
            return storage.load(self._store.path(name))
        if name in self.failures:
            raise KeyError(f"{name} failed: {self.failures[name]}")
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}: {len(self):,} explained, {len(self.failures):,} failed)"

    def summary(self) -> list[Row]:
        """A row for each explained item. No picture is read."""
        return [Row.of(name, storage.read(self._store.path(name), pictures=False)) for name in self]

    def to_frame(self) -> Any:
        """The summary as a pandas DataFrame, indexed by name."""
        return import_extra("pandas").DataFrame(self.summary(), columns=Row._fields).set_index("name")

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write one self-contained HTML page, by default report.html in the run's folder, and return its path."""
        from gpuxai.runs.report import write_report

        path = self.folder / "report.html" if path is None else Path(path)
        write_report(path, self, title=self.folder.resolve().name, settings=self.settings, failures=self.failures)
        return path


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open what `gpuxai run` wrote, finished or not."""
    return Run(Path(folder))
