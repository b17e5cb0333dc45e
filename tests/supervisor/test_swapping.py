"""The rules of swapping, over processes that do only what a test tells them."""

import asyncio
import random
from pathlib import Path

import pytest

from keepwarm.errors import KeepwarmError, QueueFull
from keepwarm.settings import Settings
from keepwarm.supervisor.catalog import Catalog, Entry
from keepwarm.supervisor.messages import Loaded, Prepared
from keepwarm.supervisor.process import Answered, Ended
from keepwarm.supervisor.supervisor import Supervisor


class Puppet:
    def __init__(self, entry, tell):
        self.tell, self.running, self.next, self.holds_memory = tell, 0, Prepared(), False

    @property
    def is_busy(self):
        return self.running > 0

    def load(self, first):
        self.next, self.holds_memory = Loaded(0, {}, [], {}), True

    def stop(self):
        assert not self.running
        self.next = Ended(0, "stopped")

    def kill(self):
        self.next, self.running = Ended(-9, "killed"), 0

    async def answer(self, call):
        yield None, b"", True


class World:
    def __init__(self, most, names="abc"):
        entries = [Entry(name=name, settings=None) for name in names]
        shared = Settings(Path(), max_queue=50)
        self.supervisor = Supervisor(Catalog(entries=entries, reread=None, shared=shared, most=most))
        self.models, self.served = self.supervisor.members, []

    def request(self, name):
        async def run():
            await self.supervisor.enter(self.models[name])
            self.models[name].process.running += 1
            self.served.append(name)

        return asyncio.create_task(run())

    async def advance(self, name):
        """Its process takes its next step, if it has been told to take one."""
        if (process := self.models[name].process) and (event := process.next) is not None:
            process.next = None
            process.tell(event)
        await self.pause()

    async def finish(self, name):
        if (process := self.models[name].process) and process.running:
            process.running -= 1
            process.tell(Answered())
        await self.pause()

    async def settle(self):
        for name in 6 * list(self.models):
            await self.advance(name)

    async def pause(self):
        for _ in range(10):
            await asyncio.sleep(0)

    def states(self):
        return [model.state for model in self.models.values()]


@pytest.fixture(autouse=True)
def puppets(monkeypatch):
    monkeypatch.setattr("keepwarm.supervisor.model.ModelProcess", Puppet)


async def request_each(world, names):
    for name in names:
        world.request(name)
        await world.settle()


def in_loop(test):
    return lambda: asyncio.run(test())


@in_loop
async def test_a_swap_waits_for_running_requests_and_then_takes_each_models_requests_together():
    world = World(most=1)
    await request_each(world, "abcbaca")
    assert (world.served, world.states()) == (["a"], ["loaded", "queued", "queued"])
    for name in "abbcc":
        await world.finish(name)
        await world.settle()
    assert "".join(world.served) == "abbccaa"


@in_loop
async def test_an_idle_model_goes_in_place_of_a_busy_one_which_then_takes_requests_again():
    world = World(most=2)
    await request_each(world, "abca")
    assert world.served == ["a", "b"]
    await world.finish("b")
    await world.settle()
    assert (world.served[2:], world.states()) == (["a", "c"], ["loaded", "unloaded", "loaded"])


@in_loop
async def test_a_model_that_nobody_waits_for_any_more_displaces_nothing():
    world = World(most=1)
    world.request("a")
    await world.settle()
    waiting = world.request("b")
    await world.settle()
    waiting.cancel()
    await world.settle()
    await world.finish("a")
    await world.settle()
    assert world.states() == ["loaded", "unloaded", "unloaded"] and world.models["a"].is_open


@in_loop
async def test_requests_past_the_queues_limit_are_refused_and_an_unload_refuses_the_rest():
    world = World(most=1)
    *waiting, extra = [world.request("a") for _ in range(51)]
    await world.pause()
    assert isinstance(extra.exception(), QueueFull)
    world.supervisor.unload(world.models["a"])
    await world.settle()
    assert all("was unloaded" in str(request.exception()) for request in waiting)
    assert world.states() == ["unloaded"] * 3


@pytest.mark.parametrize("seed", range(12))
def test_no_request_starves_while_others_keep_coming_and_the_limit_holds(seed):
    async def play():
        rng, world, waiting = random.Random(seed), World(most := 1 + seed % 3, "abcd"), {}
        for step in range(1500):
            name, chance = rng.choice("aaabbbcd"), rng.random()
            model = world.models[name]
            if chance < 0.25 and model.waiting < 3 and not (model.process and model.process.running > 2):
                waiting[world.request(name)] = step
                await world.pause()
            elif chance < 0.26 and model.process:
                model.process.kill()
                await world.advance(name)
            elif chance < 0.27:
                rng.choice([world.supervisor.load, world.supervisor.unload])(model)
            else:
                await rng.choice([world.advance, world.finish])(rng.choice("abcd"))
            assert sum(bool(m.process and m.process.holds_memory) for m in world.models.values()) <= most
            for request in [request for request in waiting if request.done()]:
                assert isinstance(request.exception(), KeepwarmError | None)
                del waiting[request]
            assert all(step - since < 500 for since in waiting.values())

    asyncio.run(play())
