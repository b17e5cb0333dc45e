"""A server under test, driven through the routes that both servers have."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from tests.support.server import Server, clean_environment, free_port

Json = dict[str, Any]
OURS = "keepwarm"


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]

    @contextmanager
    def serve(
        self, model: Path, *, context: int = 32768, slots: int = 1, ram: int = 8192, folder: str | None = None
    ) -> Iterator[Server]:
        """keepwarm runs as it ships, with its disk tier, unless the workload limits the cache."""
        with tempfile.TemporaryDirectory() as scratch:
            port, log_file = free_port(), Path(scratch, "log")
            flags = ["-m", model, "--port", port, "-c", context, "-np", slots, "--cache-ram", ram]
            if self.name == OURS:
                flags += ["--cache-dir", folder or Path(scratch, "cache")]
                flags += ["--cache-disk", 0] if ram < 8192 else []
            with log_file.open("wb") as log:
                command = [*self.command, *map(str, flags)]
                process = subprocess.Popen(command, stdout=log, stderr=log, env=clean_environment())
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=1800, trust_env=False) as client:
                server = Server(url, client, process, log_file)
                try:
                    server.wait_until_healthy()
                    yield server
                finally:
                    server.stop()


def contenders(peer: Path, threads: int) -> list[Contender]:
    common = ["-t", str(threads)]
    return [
        Contender(OURS, [sys.executable, "-m", "keepwarm", "serve", *common]),
        Contender("llama-server", [str(peer), *common]),
        Contender("llama-server -sps 0", [str(peer), *common, "-sps", "0"]),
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
