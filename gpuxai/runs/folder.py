"""The images in a folder, and whether they are still the ones that were explained."""

import hashlib
import os
from pathlib import Path
from typing import Any

_READABLE = ".jpg .jpeg .jpe .jfif .png .apng .webp .avif .gif .bmp .tif .tiff .jp2 .pbm .pgm .ppm .pnm .tga .mpo"
_WITH_PLUG_IN = ".heic .heif .jxl .dcm"  # without a Pillow plug-in these are failures, rather than passed over unseen
SUFFIXES = frozenset(f"{_READABLE} {_WITH_PLUG_IN}".split())


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        hint = "For one image, use explain." if folder.exists() else "Check the path."
        raise NotADirectoryError(f"There is no folder {str(folder)!r}. {hint}")


def find_images(folder: Path, skip: Path) -> list[str]:
    """Paths relative to `folder`, sorted. Links are followed; hidden names and the folder `skip` are not."""
    check_folder(folder)

    def walk(directory: Path, prefix: str, above: frozenset[Path]) -> list[str]:
        names = []
        with os.scandir(directory) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if not entry.is_dir():
                    names += [prefix + entry.name] * (os.path.splitext(entry.name)[1].lower() in SUFFIXES)
                elif (real := Path(entry.path).resolve()) not in above:
                    names += walk(real, f"{prefix}{entry.name}/", above | {real})
        return names

    names = sorted(walk(folder, "", frozenset([folder.resolve(), skip.resolve()])))
    if not names:
        raise FileNotFoundError(
            f"{str(folder)!r} holds no images. They are told by their endings, such as .jpg and .png."
        )
    return names


def describe(folder: Path, name: str) -> dict[str, Any]:
    with (folder / name).open("rb") as file:
        status = os.fstat(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"name": name, "size": status.st_size, "modified_ns": status.st_mtime_ns, "sha256": digest}


def has_changed(folder: Path, source: dict[str, Any]) -> bool:
    """The content is read only if the size or time differs, as the time does after a copy."""
    try:
        status = (folder / source["name"]).stat()
        if (status.st_size, status.st_mtime_ns) == (source["size"], source["modified_ns"]):
            return False
        return bool(describe(folder, source["name"])["sha256"] != source["sha256"])
    except OSError:  # the result stands until the file can be read and proves different
        return False
