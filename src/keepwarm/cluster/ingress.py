"""The cluster's one address. It admits a request, reads its prompt, and relays it to the right replica."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from fastapi import FastAPI, Request, Response

from keepwarm.api.app import guarded
from keepwarm.api.pins import read_request
from keepwarm.api.routes import generates, locate
from keepwarm.api.workers import workers_of
from keepwarm.cache.plan import Query
from keepwarm.chat.template.renderer import Renderer
from keepwarm.cluster.dispatch import PrefixDispatch
from keepwarm.cluster.fleet import Fleet
from keepwarm.engine.model import Model
from keepwarm.gateway.calls import Call
from keepwarm.gateway.relay import Relay
from keepwarm.gateway.routes import METHODS, add_merged_routes, call_of
from keepwarm.insight.refusals import Refusals
from keepwarm.runtime.adapters import Adapters
from keepwarm.runtime.service import Service
from keepwarm.runtime.vision import load_projector
from keepwarm.settings import EngineSettings, Settings
from keepwarm.store.documents import Documents


class PromptReader:
    """As much of a `Service` as it takes to turn a body into tokens. It loads none of the model's weights."""

    context = sys.maxsize  # no limit here: each replica checks a prompt against its own context
    stores_responses = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model = Model(settings.model, EngineSettings(gpu_layers=0), vocabulary_only=True)
        self.vocabulary = self.model.vocabulary
        self.renderer = Renderer(self.vocabulary, self.model.metadata, settings.chat)
        self.documents, self.adapters = Documents(), Adapters(settings.adapters)
        counting = replace(settings, images=replace(settings.images, offload=False))  # it encodes nothing
        self.projector = load_projector(counting, ExitStack())

    def forget(self, chosen: Callable[[str], bool]) -> None:
        self.renderer.memos.clear(chosen)
        self.documents.clear(chosen)

    def query(self, call: Call) -> Query | None:
        """It renders, so call it off the event loop."""
        service = cast(Service, self)
        if call.path != "/cache/lookup":
            return locate(service, call.path, call.body, call.owner)
        request, _ = read_request(service, call.body, call.owner)
        return Query(request.prompt, request.namespace, request.reuse)


def create_ingress(reader: PromptReader, fleet: Fleet) -> FastAPI:
    app = FastAPI(openapi_url=None)  # a replica's document describes these routes too
    refusals = Refusals()

    def forget(chosen: Callable[[str], bool]) -> None:
        reader.forget(chosen)
        fleet.heads.forget(chosen)

    add_merged_routes(app, fleet, refusals, forget, fleet.unreachable_writer)

    @app.api_route("/{path:path}", methods=METHODS)
    async def relay(request: Request) -> Response:
        def read(data: bytes) -> tuple[Call, Query | None]:
            call = call_of(request, data)
            return call, reader.query(call) if call.method == "POST" else None

        call, query = await workers_of(request).read(request, read)
        keeps_heads = reader.settings.chat.stable_prefix
        dispatch = PrefixDispatch(fleet, query, runs=generates(call.path), poll=call if keeps_heads else None)
        return Relay(fleet, call, dispatch)

    return guarded(app, reader.settings, refusals)
