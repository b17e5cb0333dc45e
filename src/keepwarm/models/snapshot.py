"""One revision of a repository: on the hub, or as far as it has been downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from huggingface_hub import HfApi, constants

_LISTING_SECONDS = 15


class Snapshot(Protocol):
    files: list[str]

    def get(self, file: str) -> Path:
        """The file on this machine. A snapshot's files lie together, as in the repository."""


class Remote:
    def __init__(self, repo: str, token: str | None) -> None:
        self._hub = HfApi(token=token, library_name="keepwarm")
        info = self._hub.model_info(repo, timeout=_LISTING_SECONDS)
        self._repo, self._revision = repo, info.sha
        self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def get(self, file: str) -> Path:
        """The hub's client shows progress, and gives a file its name only when it is whole."""
        return Path(self._hub.hf_hub_download(self._repo, file, revision=self._revision))


@dataclass
class Local:
    folder: Path
    files: list[str]

    def get(self, file: str) -> Path:
        return self.folder / file


def downloaded(repo: str) -> list[Local]:
    """What the hub's cache holds of a repository, newest first."""
    folders = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").glob("snapshots/*")
    return [
        Local(folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()])
        for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
    ]
