"""When the ingress counts a replica as up."""

import asyncio
from array import array

import pytest

from keepwarm.cluster.fleet import Fleet
from keepwarm.cluster.link import Cursor, Update
from keepwarm.gateway.upstreams import UpstreamLost
from keepwarm.routing.shared import Shared


class FailsToWarm:
    def __init__(self, dies):
        self.dies, self.has_failed, self.held = dies, False, asyncio.Event()
        self.updates = 3

    async def next_update(self, cursor):
        if not self.updates or (self.dies and self.has_failed):
            self.held.set()
            await asyncio.Future()  # as Serve holds a call to a dead replica
        self.updates -= 1
        return Update(Cursor("run", 0), "here", True, True, array("Q"), array("Q"), [], Shared([]))

    async def warm(self, heads):
        self.has_failed = True
        raise UpstreamLost


@pytest.mark.parametrize("dies, up", [(True, []), (False, [0])])
def test_a_replica_that_failed_to_warm_is_up_only_if_it_answers_again(dies, up):
    async def play():
        fleet = Fleet([link := FailsToWarm(dies)])
        fleet.heads.popular = lambda: ["a head"]
        fleet.start()
        await link.held.wait()
        return fleet.up

    assert asyncio.run(play()) == up
