"""From where a config says that data is to where a reader can open it."""

import os
import re
from pathlib import Path

from modelyard.config.paths import HUB
from modelyard.config.signed import unsigned
from modelyard.data.media.images import is_image
from modelyard.data.sources.hub_data import download
from modelyard.data.storage.archives import unzipped
from modelyard.data.storage.local import is_url
from modelyard.data.storage.walk import children
from modelyard.errors import InputError

_ZIP = re.compile(r"(?i)\.zip(?=/|$)")
_NOTES = re.compile(r"(?i)(readme|licen[cs]e|copying|citation).*|.*\.(md|pdf|html?|docx?|url)")


def locate(location: str) -> str:
    """A local path for a zip file, a path inside one, or a Hub data set. Others stay the same."""
    if location.startswith(HUB):
        location = download(location)
    for match in () if is_url(location) else _ZIP.finditer(location):
        if os.path.isfile(archive := location[: match.end()]):  # noqa: PTH113
            return locate(f"{unzipped(Path(archive))}{location[match.end() :]}")
    return location


def unwrap(folder: Path) -> Path:
    """Go down through folders that hold only one other, and perhaps a README or a licence."""
    while True:
        folders, files = children(folder)
        if len(folders) != 1 or (folder / folders[0]).is_symlink():
            return folder
        if any(is_image(f"{folder}/{name}") or not _NOTES.fullmatch(name) for name in files):
            return folder
        folder /= folders[0]


def not_found(location: object, what: str) -> InputError:
    """`what` is what was looked for, such as "folder"."""
    path, hint = Path(str(location)), ""
    if not os.path.exists(path.parent) and os.path.exists(path.parent.parent):  # noqa: PTH110
        name = f"{path.parent.name}/{path.name}"
        hint = f" For a data set on the Hugging Face Hub, write {HUB}{name}."
    return InputError(f"There is no {what} at {unsigned(str(location))}. Check the path.{hint}")
