"""The images in a folder, and whether they are still the ones that were explained."""

import hashlib
import os
import stat
from pathlib import Path
from typing import Any

_READABLE = ".jpg .jpeg .jpe .jfif .png .apng .webp .avif .gif .bmp .tif .tiff .jp2 .pbm .pgm .ppm .pnm .tga .mpo"
_WITH_PLUG_IN = ".heic .heif .jxl .dcm"  # without a Pillow plug-in these are failures, rather than passed over unseen
SUFFIXES = frozenset(f"{_READABLE} {_WITH_PLUG_IN}".split())


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        hint = "For one image, use explain." if folder.exists() else "Check the path."
        raise NotADirectoryError(f"There is no folder {str(folder)!r}. {hint}")


def find_images(folder: Path) -> list[str]:
    """Paths relative to `folder`, sorted. Links are followed, and hidden names are not.

    A folder or link that cannot be opened is listed too, so that it fails in plain sight.
    """
    check_folder(folder)

    def walk(directory: Path, prefix: str, above: frozenset[Path]) -> list[str]:
        names = []
        for name in (name for name in os.listdir(directory) if not name.startswith(".") and name != "lost+found"):
            try:
                if not stat.S_ISDIR((directory / name).stat().st_mode):
                    names += [prefix + name] * (os.path.splitext(name)[1].lower() in SUFFIXES)
                elif (real := (directory / name).resolve()) not in above:
                    names += walk(real, f"{prefix}{name}/", above | {real})
            except OSError:
                names.append(prefix + name)
        return names

    names = sorted(walk(folder, "", frozenset([folder.resolve()])))
    if not names:
        raise FileNotFoundError(
            f"{str(folder)!r} holds no images. They are told by their endings, such as .jpg and .png."
        )
    return names


def stamp(path: Path) -> tuple[int, int] | None:
    """A file's size and time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def describe(folder: Path, name: str, before: tuple[int, int] | None) -> dict[str, Any]:
    """The file that was explained, given its stamp from before it was read."""
    with (folder / name).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if before is None or stamp(folder / name) != before:
        raise OSError("The file changed while it was being explained. Run again once it is complete.")
    return {"name": name, "size": before[0], "modified_ns": before[1], "sha256": digest}


def has_changed(folder: Path, source: dict[str, Any]) -> bool:
    """The content is read only if the size or time differs, as the time does after a copy."""
    now = stamp(folder / source["name"])
    try:
        same = now == (source["size"], source["modified_ns"])
        return not same and describe(folder, source["name"], now)["sha256"] != source["sha256"]
    except OSError:  # the result stands until the file can be read and proves different
        return False
