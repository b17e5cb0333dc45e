"""Replicas that come and go, over a shared folder, in this process. `make two-nodes` does the same on Ray."""

import asyncio
from contextlib import ExitStack

import httpx

from keepwarm.cluster import updates
from keepwarm.cluster.fleet import Fleet
from keepwarm.cluster.ingress import PromptReader, create_ingress
from keepwarm.cluster.link import LEAVING_SECONDS, Departed
from keepwarm.cluster.replica import Replica
from keepwarm.cluster.updates import LogLines
from tests.api.support import CHAT, words
from tests.remote.conftest import loading_always_pays  # noqa: F401
from tests.remote.support import machine

HEAD = {"role": "system", "content": words(400)}


class Leaver(Replica):
    has_left = False

    async def next_update(self, cursor):
        if self.has_left:
            raise Departed
        return await super().next_update(cursor)


class Pool(asyncio.Queue):
    async def newcomer(self, known):
        return await self.get()


async def reach(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_a_newcomer_has_the_head_and_takes_over_from_one_that_leaves(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(updates, "PERIOD_SECONDS", 0.02)

    async def play(services):
        first, second = (Leaver(service, LogLines()) for service in services)
        fleet = Fleet([], pool := Pool(), fewest=1)
        transport = httpx.ASGITransport(create_ingress(PromptReader(services[0].settings), fleet))
        client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

        async def join(replica):
            await replica.start()
            count = len(fleet.up)
            pool.put_nowait(replica)
            await reach(lambda: len(fleet.up) > count)

        async def ask(*messages):
            reply = await client.post(CHAT, json={"messages": [HEAD, *messages], "max_tokens": 1})
            return reply.headers["x-keepwarm-replica"], reply.json()["cache"]

        fleet.start()
        await join(first)
        for _ in range(2):
            await ask(question := {"role": "user", "content": words(300)})
        await reach(lambda: len(fleet.router._shared) == 3)  # the head, and each conversation
        await join(second)
        assert services[1].remote.usage().downloaded and services[1].statistics.prefill_tokens == 1

        first.has_left = True
        await reach(lambda: list(fleet.members) == [1])
        turn = {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}
        replica, cache = await ask(question, *turn)
        assert replica == "1" and 300 <= cache["sources"]["remote"] < 400 and cache["evaluated"] < 30
        refused = await client.post("/cache/clear")
        assert refused.status_code == 503 and "is leaving" in refused.text and not fleet.heads.popular()
        fleet._gone_at -= LEAVING_SECONDS
        assert (await client.post("/cache/clear")).is_success

    with ExitStack() as stack:
        asyncio.run(
            play([stack.enter_context(machine(tiny_model("hybrid"), tmp_path)).service for _ in "ab"])
        )
