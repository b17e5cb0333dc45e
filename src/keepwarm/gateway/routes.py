"""The routes that concern every upstream, and so are not relayed to just one."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest

from keepwarm.api import body
from keepwarm.api.access import is_admitted, owner_of
from keepwarm.api.failures import Failure
from keepwarm.api.monitoring import namespaces_to_clear
from keepwarm.api.views import PRIVATE
from keepwarm.api.wire import Json, JsonResponse
from keepwarm.errors import ShuttingDown
from keepwarm.gateway.calls import Call, ReplyPart
from keepwarm.gateway.upstreams import Label, UpstreamLost, Upstreams
from keepwarm.gateway.views import merge_activity, merge_caches, merge_metrics, merge_slots
from keepwarm.insight import metrics
from keepwarm.insight.refusals import Refusals

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def add_merged_routes(
    app: FastAPI,
    upstreams: Upstreams[Label],
    refusals: Refusals,
    forget: Callable[[Callable[[str], bool]], None] | None = None,
    unreachable_writer: Callable[[], str | None] = lambda: None,
) -> None:
    """`refusals` are the gateway's own. If it renders prompts, `forget` clears what it holds of them.

    `unreachable_writer` names anything that a clear cannot reach, but that may still store prompts.
    """
    none_running = f"no {upstreams.noun} is running"

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> JsonResponse:
        if not upstreams.up:
            raise ShuttingDown(none_running)
        return JsonResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        pages = await read_all(upstreams, await read_call(request))
        noun, members, own = upstreams.noun, upstreams.members, generate_latest(refusals)
        page = await asyncio.to_thread(lambda: merge_metrics(noun, members, pages, own, "ingress"))
        return Response(page, media_type=metrics.CONTENT_TYPE)

    async def states(request: Request) -> dict[Label, Json]:
        if not (pages := await read_all(upstreams, await read_call(request))):
            raise ShuttingDown(none_running)
        return {label: json.loads(page) for label, page in pages.items()}

    @app.get("/cache")
    async def cache(request: Request) -> JsonResponse:
        view = merge_caches(upstreams, await states(request), refusals.recent(owner_of(request)))
        return JsonResponse(view, headers=PRIVATE)

    @app.get("/cache/activity")
    async def activity(request: Request) -> JsonResponse:
        return JsonResponse(merge_activity(upstreams, await states(request)), headers=PRIVATE)

    @app.get("/slots")
    async def slots(request: Request) -> JsonResponse:
        pages = await read_all(upstreams, await read_call(request))
        return JsonResponse(
            merge_slots(upstreams, {label: json.loads(page) for label, page in pages.items()})
        )

    @app.post("/cache/pin")
    @app.post("/cache/unpin")
    async def everywhere(request: Request) -> Response:
        call = await read_call(request)
        return _verdict(upstreams, call, await _ask_all(upstreams, call))

    @app.post("/cache/clear")
    async def clear(request: Request) -> Response:
        call = await read_call(request)
        chosen = await namespaces_to_clear(request, call.body)
        refusals.forget(call.owner)
        if forget:
            forget(chosen)
        # It may finish during the clear, after its namespace has been emptied.
        earlier = unreachable_writer()
        replies = await _ask_all(upstreams, call)
        if writer := unreachable_writer() or earlier:
            return Failure(503, writer).response(call.path)
        return _verdict(upstreams, call, replies)


async def read_call(request: Request) -> Call:
    return call_of(request, await body.read(request))


def call_of(request: Request, data: bytes) -> Call:
    owner = owner_of(request) if is_admitted(request.scope) else ""  # /health asks for no key
    return Call(request.method, request.scope["path"], data, owner)


async def _ask_all(upstreams: Upstreams[Label], call: Call) -> dict[Label, ReplyPart]:
    """The replies of the upstreams that are up. None of these routes streams, so a reply is one part."""

    async def ask(label: Label) -> tuple[Label, ReplyPart | None]:
        try:
            async with aclosing(upstreams.ask(label, call)) as parts:
                return label, await anext(parts)
        except UpstreamLost:
            return label, None

    return {label: reply for label, reply in await asyncio.gather(*map(ask, upstreams.up)) if reply}


async def read_all(upstreams: Upstreams[Label], call: Call) -> dict[Label, bytes]:
    """The bodies of the replies that have status 200."""
    replies = await _ask_all(upstreams, call)
    return {label: reply.data for label, reply in replies.items() if _status(reply) == 200}


def _verdict(upstreams: Upstreams[Label], call: Call, replies: dict[Label, ReplyPart]) -> Response:
    """A change is done only when every upstream has made it, so the worst reply is the answer.

    A 404 counts only if all gave one: an upstream that never had a pin has nothing to remove.
    """
    if missing := ", ".join(str(label) for label in upstreams.members if label not in replies):
        message = f"{upstreams.noun}s that are down were left out ({missing}): try again"
        return Failure(503, message).response(call.path)
    worst = max(replies.values(), key=lambda reply: 0 if _status(reply) == 404 else _status(reply))
    return Response(worst.data, _status(worst), media_type="application/json")


def _status(reply: ReplyPart) -> int:
    assert reply.head
    return reply.head.status
