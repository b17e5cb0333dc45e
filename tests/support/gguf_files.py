"""Writing the tests' GGUF files."""

from collections.abc import Callable
from pathlib import Path

import gguf
from filelock import FileLock


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def written_once(path: Path, fill: Callable[[Path], gguf.GGUFWriter]) -> Path:
    """Tests in other processes may ask for the same file, and must never see half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            finish(fill(draft := path.with_suffix(".part")))
            draft.replace(path)
    return path
