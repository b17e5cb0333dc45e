"""A server under test, driven through the routes that both servers have."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tests.support.server import Server, launch

Json = dict[str, Any]
OURS = "keepwarm"
USUAL = (OURS, "llama-server", "llama-server -sps 0")
# The best of 20 settings of its own drafters, on a CPU.
TUNED = "-sps 0 --spec-type ngram-simple --spec-ngram-simple-size-n 5 --spec-ngram-simple-size-m 5"


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    processes: list[psutil.Process] = field(default_factory=list)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Outside this, its processes are suspended: they neither slow the others nor gain idle time."""
        for process in self.processes:
            process.resume()
        yield
        for process in self.processes:
            process.suspend()

    @contextmanager
    def serve(
        self,
        model: Path,
        *,
        context: int = 32768,
        slots: int | None = 1,
        ram: int = 8192,
        folder: str | None = None,
    ) -> Iterator[Server]:
        """keepwarm runs as it ships, with its disk tier, unless the workload limits the cache."""
        flags = ["-m", model, "--port", "{port}", "-c", context, "--cache-ram", ram]
        flags += ["-np", slots] if slots else []
        if self.name.startswith(OURS):
            flags += ["--cache-dir", folder or "{scratch}", *(["--cache-disk", 0] if ram < 8192 else [])]
        with launch([*self.command, *flags]) as server:
            server.client.timeout = None
            self.processes.append(process := psutil.Process(server.process.pid))
            try:
                yield server
            except Exception as error:
                error.add_note(f"{self.name}, exit code {server.process.poll()}:\n{server.log[-2000:]}")
                raise
            finally:
                self.processes.remove(process)
                process.resume()  # or it could not be stopped


def contenders(peer: Path, threads: int) -> list[Contender]:
    common = ["-t", str(threads)]
    # With these F16 models the flag only leaves out AMX, as keepwarm does, so both run the same kernels.
    theirs = [str(peer), *common, "--no-repack"]
    return [
        Contender(OURS, ours := [sys.executable, "-m", "keepwarm", "serve", *common]),
        Contender("keepwarm plain", [*ours, "--spec-type", "none"]),
        Contender("llama-server", theirs),
        Contender("llama-server -sps 0", [*theirs, "-sps", "0"]),
        Contender("llama-server tuned", [*theirs, *TUNED.split()]),
    ]


def chat(server: Server, messages: list[Json], **options: Any) -> tuple[Json, float]:
    """The reply, and the seconds that the client waited for it. By default that is for one token."""
    body = {"messages": messages, "max_tokens": 1, "temperature": 0, **options}
    request = server.client.build_request("POST", "/v1/chat/completions", json=body)
    started = time.perf_counter()
    response = server.client.send(request)
    seconds = time.perf_counter() - started
    if not response.is_success:
        raise RuntimeError(f"{response.status_code}: {response.text[:300]}")
    return response.json(), seconds
