"""The routes that are answered from embeddings, beside a chat model or for a model that has only these."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response

from keepwarm.api.access import owner_of
from keepwarm.api.body import parse, read
from keepwarm.api.protocols.embeddings import (
    EmbeddingBody,
    NativeEmbeddingBody,
    RerankBody,
    VectorsBody,
)
from keepwarm.api.wire import JsonResponse
from keepwarm.api.workers import unless_gone, workers_of
from keepwarm.prompt import Tokens
from keepwarm.runtime.embedding import Embeddings
from keepwarm.runtime.embedding_service import AnyService

# A search query takes less time to read, or to answer, than handing it to another thread does.
_BRIEF_BODY_BYTES, _BRIEF_REPLY_BYTES = 512, 16 * 1024


@dataclass(frozen=True)
class Embed:
    paths: tuple[str, ...]  # the route, then its aliases
    summary: str
    body: type[VectorsBody]

    async def answer(self, service: AnyService, journal: object, request: Request) -> Response:
        workers = workers_of(request)

        def prepare() -> tuple[VectorsBody, Embeddings, list[Tokens]]:
            body = parse(self.body, data)
            embeddings = body.check(service.embeddings)
            return body, embeddings, embeddings.checked(body.inputs(service, embeddings.longest))

        data = await read(request)
        if is_brief := len(data) <= _BRIEF_BODY_BYTES and self.body is not RerankBody:  # it has a template
            body, embeddings, inputs = workers.run_here(prepare)
        else:
            body, embeddings, inputs = await unless_gone(request, workers.run(len(data), prepare))
        adapters, _ = service.adapters.chosen(owner_of(request), body.scales)  # nothing invokes the others
        vectors = await unless_gone(request, embeddings.embed(inputs, adapters))
        size, tokens = sum(rows.nbytes for rows in vectors), sum(map(len, inputs))

        def respond() -> Response:
            return JsonResponse(body.reply(service, vectors, tokens))

        return respond() if is_brief and size <= _BRIEF_REPLY_BYTES else await workers.run(size, respond)


EMBEDDING_ROUTES = (
    Embed(("/v1/embeddings",), "OpenAI Embeddings", EmbeddingBody),
    Embed(("/embeddings", "/embedding"), "llama-server's embeddings", NativeEmbeddingBody),
    Embed(
        ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"), "Score documents for a query", RerankBody
    ),
)
