"""Stands between a client and the server. It adds `grammar` to each request, and changes nothing else."""

import json
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.api.support import PROTOCOLS, events, saying
from tests.clients.task import Step

PAUSE_SECONDS = 1.0  # a slow tool, or a quick reader
_HOP_HEADERS = ("host", "content-length", "connection", "accept-encoding", "transfer-encoding")


@dataclass
class Exchange:
    route: str
    body: dict
    step: Step | None  # None: a side request, such as for a title, or one too many
    status: int = 0
    reply: bytearray = field(default_factory=bytearray)

    @property
    def totals(self):
        """The object in the reply that has its usage, or None if the reply broke off."""
        text = self.reply.decode()
        objects = events(text.splitlines()) if self.body.get("stream") else [json.loads(text)]
        return next((item for event in objects if "timings" in (item := event.get("response", event))), None)


class Handler(BaseHTTPRequestHandler):
    def forward(self):
        proxy, route = self.server, self.path.partition("?")[0]
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        exchange = Exchange(route, {}, None)
        if self.command == "POST" and route in PROTOCOLS:
            exchange.body = json.loads(data)
            if exchange.body.get("tools") and proxy.steps:
                exchange.step = proxy.steps.popleft()
                proxy.pause()
            grammar = exchange.step.grammar if exchange.step else saying("About a café")
            data = json.dumps(exchange.body | {"grammar": grammar}).encode()
        proxy.exchanges.append(exchange)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
        with proxy.upstream.stream(self.command, self.path, content=data, headers=headers) as response:
            exchange.status = response.status_code
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers.get("content-type", "text/plain"))
            self.end_headers()
            for chunk in response.iter_bytes():
                exchange.reply += chunk
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = forward

    def log_message(self, *arguments):
        pass


class Proxy(ThreadingHTTPServer):
    def __init__(self, port, upstream):
        super().__init__(("127.0.0.1", port), Handler)
        self.upstream = upstream
        self.steps = deque()
        self.exchanges = []

    def pause(self):
        """On a busy machine the pause lasts until the server is at rest."""
        while True:
            time.sleep(PAUSE_SECONDS)
            if not any(slot["is_processing"] for slot in self.upstream.get("/slots").json()):
                return


@contextmanager
def proxying(port, server):
    with Proxy(port, server.client) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
