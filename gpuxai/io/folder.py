"""The files in a folder, and whether they are still the ones that were explained."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_READABLE = ".jpg .jpeg .jpe .jfif .png .apng .webp .avif .gif .bmp .tif .tiff .jp2 .pbm .pgm .ppm .pnm .tga .mpo"
# Pillow reads these only with a plug-in. Without one they are reported as failures, and not passed over unseen.
_WITH_PLUG_IN = ".heic .heif .jxl .dcm"
IMAGE_SUFFIXES = frozenset(f"{_READABLE} {_WITH_PLUG_IN}".split())


class _Stamp(NamedTuple):
    """What tells, without reading a file, that it has not been written to."""

    size: int
    modified_ns: int


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Files:
    """The inputs of a run that are files. Each is named by its path, which is absolute or relative to `path`.

    Args:
        unit: what messages call one input: "image" or "text".
    """

    def __init__(self, path: Path, names: Iterable[str], unit: str) -> None:
        self.path = path
        self.unit = unit
        self._names = list(dict.fromkeys(names))
        self._stamps_when_fetched: dict[str, _Stamp | None] = {}

    def names(self) -> list[str]:
        return self._names

    def fetch(self, name: str) -> Any:
        """The path of a file that is about to be read. Its stamp is noted, so that `describe` can see any change."""
        self._stamps_when_fetched[name] = self._stamp(name)
        return self.path / name

    def describe(self, name: str) -> dict[str, Any]:
        """What is saved beside the result of a file that was fetched, for `has_changed`."""
        digest = file_digest(self.path / name)
        stamp = self._stamps_when_fetched[name]
        if stamp is None or self._stamp(name) != stamp:
            raise OSError("The file changed while it was being explained. Run again once it is complete.")
        return {"name": name, "size": stamp.size, "modified_ns": stamp.modified_ns, "sha256": digest}

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        """Whether a file differs from what `describe` gave.

        Its content is read only if its size or time differs, as the time does after a copy.
        """
        name = source["name"]
        self._stamps_when_fetched[name] = self._stamp(name)
        if self._stamps_when_fetched[name] == (source.get("size"), source.get("modified_ns")):
            return False
        try:
            return bool(self.describe(name)["sha256"] != source["sha256"])
        except OSError:  # the result stands until the file can be read and proves different
            return False

    def _stamp(self, name: str) -> _Stamp | None:
        try:
            status = (self.path / name).stat()
        except OSError:
            return None
        return _Stamp(status.st_size, status.st_mtime_ns)


class Folder(Files):
    """The files in a folder, at any depth.

    Args:
        suffixes: the endings, in lower case, of the files that are inputs.
    """

    def __init__(self, path: Path, suffixes: Collection[str] = IMAGE_SUFFIXES, unit: str = "image") -> None:
        if not path.is_dir():
            hint = f"For one {unit}, use explain." if path.exists() else "Check the path."
            raise NotADirectoryError(f"There is no folder {str(path)!r}. {hint}")
        super().__init__(path, (), unit)
        self._suffixes = suffixes

    def found(self) -> list[str]:
        """The names of the inputs at any depth, sorted. Links are followed, and hidden files and folders skipped.

        A folder or link that cannot be opened is listed too, so that it is reported as a failure.
        """
        return sorted(self._walk(self.path, "", frozenset([self.path.resolve()])))

    def names(self) -> list[str]:
        """As `found`, but it raises if there are none."""
        names = self.found()
        if not names:
            endings = ".jpg and .png" if self.unit == "image" else ".txt and .md"
            raise FileNotFoundError(
                f"{str(self.path)!r} holds no {self.unit}s. They are told by their endings, such as {endings}."
            )
        return names

    def _walk(self, directory: Path, prefix: str, ancestors: frozenset[Path]) -> list[str]:
        """The names under a directory. A link back to one of its `ancestors` would be a loop, and is left out."""
        names = []
        for entry in os.listdir(directory):
            if entry.startswith(".") or entry == "lost+found":
                continue
            path = directory / entry
            try:
                if stat.S_ISDIR(path.stat().st_mode):  # unlike `is_dir`, this raises for a broken link
                    resolved = path.resolve()
                    if resolved not in ancestors:
                        names += self._walk(resolved, f"{prefix}{entry}/", ancestors | {resolved})
                elif os.path.splitext(entry)[1].lower() in self._suffixes:
                    names.append(prefix + entry)
            except OSError:
                names.append(prefix + entry)
        return names
