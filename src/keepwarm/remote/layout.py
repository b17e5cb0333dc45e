"""The remote format: what objects are called, and what they hold. docs/remote.md describes it.

A *piece* is one segment of rows, or one checkpoint. A *manifest* lists the pieces that restore one position.
It is filed under the block in which that position lies, so listing a prompt's blocks finds its manifests.
"""

import base64
import hashlib
import re
from typing import NamedTuple

import xxhash
from pydantic import TypeAdapter, ValidationError

from keepwarm.cache.sequences import State
from keepwarm.prompt import Tokens
from keepwarm.scope import namespace_in
from keepwarm.store.files import seal, unseal
from keepwarm.store.record import Damaged

FORMAT_VERSION = 1
ROOT = f"keepwarm-remote-{FORMAT_VERSION}"
STATE, WITNESSES = "state", "witnesses"
BLOCK_TOKENS = 1024
_MANIFEST_NAME = re.compile(r"(\d{10})-([0-9a-f]{32})-([\w.]+)")


class Piece(NamedTuple):
    start: int
    end: int  # of all that it holds, which may be more than a manifest uses; a checkpoint's is its start
    size: int
    checksum: str
    maker: str
    prefix: str  # the digest of the tokens before `start`

    @property
    def name(self) -> str:
        return f"{self.prefix}-{self.checksum}-{self.size}"


class Manifest(NamedTuple):
    position: int
    rows: list[Piece]  # each is used up to the next one's start, and the last up to `position`
    checkpoint: Piece | None

    @property
    def pieces(self) -> list[Piece]:
        return [*self.rows, self.checkpoint] if self.checkpoint else self.rows

    def encode(self, path: str) -> bytes:
        return seal(path.encode(), _MANIFESTS.dump_json(self))

    @staticmethod
    def decode(path: str, content: bytes) -> "Manifest":
        """Raises Damaged. The checksum covers the path, so a manifest is of no use under another name."""
        try:
            return _MANIFESTS.validate_json(unseal(path.encode(), content))
        except ValidationError:
            raise Damaged("a manifest cannot be read") from None


_MANIFESTS = TypeAdapter(Manifest)


class Names:
    """Those of one prompt's objects. Each follows from the identity, the namespace and a prefix."""

    def __init__(self, identity: bytes, namespace: str, tokens: Tokens) -> None:
        name = namespace.encode("utf-8", "surrogatepass")
        # Adapters are in the digests alone: a few would make the name too long for a file system.
        folder = namespace_in(namespace).encode("utf-8", "surrogatepass")
        self.folder = f"{STATE}/n{base64.urlsafe_b64encode(folder).decode().rstrip('=')}"
        self._tokens = tokens
        self._blocks = [hashlib.blake2b(len(name).to_bytes(8, "little") + name, digest_size=16, key=identity)]
        for start in range(0, len(tokens), BLOCK_TOKENS):
            self._blocks.append(self._extended(len(self._blocks) - 1, start + BLOCK_TOKENS))

    def digest(self, position: int) -> str:
        return self._extended(position // BLOCK_TOKENS, position).hexdigest()

    def block(self, index: int) -> str:
        return f"{self.folder}/manifests/{self._blocks[index].hexdigest()}"

    def manifest(self, position: int, maker: str) -> str:
        return f"{self.block(position // BLOCK_TOKENS)}/{position:010}-{self.digest(position)}-{maker}"

    def piece(self, piece: Piece) -> str:
        return f"{self.folder}/pieces/{piece.name}"

    def position_of(self, path: str) -> int:
        """The position that a listed manifest restores, or 0 if it is not one of this prompt's."""
        named = _MANIFEST_NAME.fullmatch(path.rpartition("/")[2])
        position = int(named[1]) if named else 0
        return (
            position if named and position <= len(self._tokens) and named[2] == self.digest(position) else 0
        )

    def _extended(self, block: int, position: int) -> "hashlib.blake2b":
        digest = self._blocks[block].copy()
        digest.update(self._tokens[block * BLOCK_TOKENS : position])
        return digest


def namespace_of(folder: str) -> str | None:
    """None for a folder that is not ours."""
    try:
        return base64.urlsafe_b64decode(folder.removeprefix(f"{STATE}/n") + "==").decode(
            "utf-8", "surrogatepass"
        )
    except ValueError:
        return None


def checksum(state: State) -> str:
    digest = xxhash.xxh3_128()
    digest.update(state)  # releases the GIL
    return digest.hexdigest()


def witness_folder(identity: bytes) -> str:
    return f"{WITNESSES}/{identity.hex()}"
