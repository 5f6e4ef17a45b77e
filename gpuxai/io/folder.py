"""The files in a folder, and whether they are still the ones that were explained."""

import hashlib
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_READABLE = ".jpg .jpeg .jpe .jfif .png .apng .webp .avif .gif .bmp .tif .tiff .jp2 .pbm .pgm .ppm .pnm .tga .mpo"
_WITH_PLUG_IN = ".heic .heif .jxl .dcm"  # without a Pillow plug-in these are failures, rather than passed over unseen
IMAGE_SUFFIXES = frozenset(f"{_READABLE} {_WITH_PLUG_IN}".split())


class Folder:
    def __init__(self, path: Path, suffixes: Collection[str] = IMAGE_SUFFIXES, unit: str = "image") -> None:
        if not path.is_dir():
            hint = f"For one {unit}, use explain." if path.exists() else "Check the path."
            raise NotADirectoryError(f"There is no folder {str(path)!r}. {hint}")
        self.path, self._suffixes, self.unit = path, suffixes, unit
        self._stamps: dict[str, tuple[int, int] | None] = {}  # from before each file was read

    def found(self) -> list[str]:
        """Paths relative to the folder, sorted. Links are followed, and hidden names are not.

        A folder or link that cannot be opened is listed too, so that it fails in plain sight.
        """
        return sorted(self._walk(self.path, "", frozenset([self.path.resolve()])))

    def names(self) -> list[str]:
        if not (names := self.found()):
            endings = ".jpg and .png" if self.unit == "image" else ".txt and .md"
            raise FileNotFoundError(
                f"{str(self.path)!r} holds no {self.unit}s. They are told by their endings, such as {endings}."
            )
        return names

    def _walk(self, directory: Path, prefix: str, above: frozenset[Path]) -> list[str]:
        names = []
        for name in (name for name in os.listdir(directory) if not name.startswith(".") and name != "lost+found"):
            try:
                if not stat.S_ISDIR((directory / name).stat().st_mode):
                    names += [prefix + name] * (os.path.splitext(name)[1].lower() in self._suffixes)
                elif (real := (directory / name).resolve()) not in above:
                    names += self._walk(real, f"{prefix}{name}/", above | {real})
            except OSError:
                names.append(prefix + name)
        return names

    def _stamp(self, name: str) -> tuple[int, int] | None:
        """A file's size and time."""
        try:
            status = (self.path / name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    def fetch(self, name: str) -> Path:
        self._stamps[name] = self._stamp(name)
        return self.path / name

    def describe(self, name: str) -> dict[str, Any]:
        with (self.path / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if (before := self._stamps[name]) is None or self._stamp(name) != before:
            raise OSError("The file changed while it was being explained. Run again once it is complete.")
        return {"name": name, "size": before[0], "modified_ns": before[1], "sha256": digest}

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        """The content is read only if the size or time differs, as the time does after a copy."""
        self.fetch(name := source["name"])
        try:
            same = self._stamps[name] == (source.get("size"), source.get("modified_ns"))
            return not same and self.describe(name)["sha256"] != source["sha256"]
        except OSError:  # the result stands until the file can be read and proves different
            return False
