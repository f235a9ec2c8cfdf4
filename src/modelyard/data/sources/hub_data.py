"""Data sets on the Hugging Face Hub, downloaded by its client into its own cache."""

import glob
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from modelyard.config.paths import HUB
from modelyard.console import log
from modelyard.data.ledger import data_rules, remembered
from modelyard.data.splits import split_in
from modelyard.errors import InputError, listing

_ADDRESS = re.compile(r"([^/@]+(?:/[^/@]+)?)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*?))?/*")


def download(location: str) -> str:
    """The local copy of hf://datasets/OWNER/NAME[@REVISION][/PATH]. A run keeps its first commit.

    Tar shards are read where they are, so their location is returned as it is.
    """
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    address = _ADDRESS.fullmatch(location.removeprefix(HUB))
    if not address:
        raise InputError(f"{location} names no data set. Write {HUB}OWNER/NAME.")
    name, revision, inner = address[1], address[2], address[3] or ""
    if re.search(r"[*?{]|\.tar$", inner):
        return location
    patterns = [glob.escape(inner), f"{glob.escape(inner)}/*"] if inner else None

    def snapshot(revision: str | None) -> Path:
        options = {"repo_type": "dataset", "revision": revision, "allow_patterns": patterns}
        return Path(huggingface_hub.snapshot_download(name, **options))  # type: ignore[call-overload]

    def first_commit() -> str | None:
        names = []
        with suppress(Exception):  # Offline, an earlier download will do; `snapshot` says if not.
            names = huggingface_hub.list_repo_files(name, repo_type="dataset", revision=revision)
        files = [path for path in map(PurePosixPath, names) if path.is_relative_to(inner)]
        if any(path.suffix == ".tar" for path in files):
            return None
        _require_one_subset(location.rstrip("/"), [path.relative_to(inner) for path in files])
        return snapshot(revision).name

    try:
        if (commit := remembered(f"commit of {location}", first_commit)) is None:
            return location
        path = snapshot(commit) / inner
    except InputError:
        raise
    except GatedRepoError as error:
        raise InputError(
            f"The data set {name} is gated. Accept its terms on its page on the Hugging Face Hub, "
            "and then log in with: hf auth login"
        ) from error
    except RepositoryNotFoundError as error:
        raise InputError(
            f"The Hub has no data set {name}. Check the name, and log in if it is private."
        ) from error
    except Exception as error:  # The client's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot download the data set {name}: {cause}") from error
    if not path.exists():
        raise InputError(f"The data set {name} has no {inner or 'files'}. Check the path.")
    log.info(f"{location} is read at commit {commit[:7]}.")
    return str(path)


def _require_one_subset(location: str, files: list[PurePosixPath]) -> None:
    """Subsets lie in a folder each, and can be far too large to download together."""
    folders = {
        "/".join(part for part in path.parent.parts if not split_in(part))
        for path in files
        if path.suffix == ".parquet"
    }
    if len(folders) > 1 and data_rules() > 1:
        choices = [f"{location}/{folder}" for folder in sorted(folders) if folder]
        raise InputError(f"{location} has several subsets. Give one of:{listing(choices, 50)}")
