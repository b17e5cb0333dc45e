"""One revision of a repository: on the hub, or as far as it has been downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import huggingface_hub
from huggingface_hub import constants

_LISTING_SECONDS = 15


class Snapshot(Protocol):
    files: list[str]

    def get(self, file: str) -> Path:
        """The file on this machine. A snapshot's files lie together, as in the repository."""


class Remote:
    def __init__(self, repo: str, token: str | None) -> None:
        info = huggingface_hub.model_info(repo, token=token, timeout=_LISTING_SECONDS)
        self._repo, self._token, self._revision = repo, token, info.sha
        self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def get(self, file: str) -> Path:
        """The hub's client shows progress, and keeps no file that is incomplete."""
        return Path(
            huggingface_hub.hf_hub_download(self._repo, file, revision=self._revision, token=self._token)
        )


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
