"""Drafting among prefills, forks, restores, cancellations and a full pool, against cold logits."""

import asyncio
import random
from contextlib import nullcontext

import pytest

from keepwarm.engine.rollback import InPlace
from keepwarm.scheduler import completion
from keepwarm.settings import DraftSettings, Sampling
from tests.drafting.support import as_on_a_gpu
from tests.support.models import KINDS
from tests.support.service import (
    GREEDY,
    ROUNDING,
    collect,
    ids,
    on_engine,
    request,
    running,
    submit_together,
    together,
)

# A few tokens are all that the model may write, so its text repeats itself, though not reliably.
WORDS = ids(3, "words")
CHATTER = Sampling(temperature=0, repeat_penalty=1.02, repeat_last_n=3, logit_bias=dict.fromkeys(WORDS, 20))
# A follower knows nothing of the ban, so a third of its guesses are wrong.
CENSORED = Sampling(temperature=0, ignore_eos=True, logit_bias=dict.fromkeys(range(0, 49_000, 3), -100))


async def play(server, rng, replies, samplings):
    """Several requests at once, on branches of what has been said so far. One is cancelled as it writes."""
    requests = []
    for _ in range(rng.randint(2, 4)):
        prompt, reply = rng.choice(replies) if replies else (ids(40, 0), None)
        said = prompt + (reply.ids if reply else [])
        kept = rng.choice([len(said), len(prompt), rng.randrange(len(said))])
        prompt = said[:kept][:150] + ids(rng.choice([1, 5, 80]), rng.random())
        sampling = rng.choice(samplings)
        requests.append(request(prompt, sampling=sampling, max_tokens=rng.choice([2, 15, 40])))
    cancelled, *streams = await submit_together(
        server, [request(ids(30, rng.random()), sampling=CHATTER, max_tokens=100), *requests]
    )
    while not any(hasattr(event, "id") for event in await cancelled.take()):
        pass
    on_engine(server.service, lambda scheduler: cancelled.cancel())
    answers = await asyncio.gather(*map(collect, streams))
    replies += [(list(each.prompt.tokens), answer) for each, answer in zip(requests, answers, strict=True)]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *((kind, source) for kind in KINDS for source in ("lookup", "model")),
        ("mtp", "head"),
        ("hybrid", "in place"),
    ],
)
def test_drafted_logits_are_those_of_a_cold_run(tiny_model, free_guesses, monkeypatch, kind, source):
    monkeypatch.setattr(completion, "_RESERVE_TOKENS", 8)  # so that short replies can fill the pool
    in_place = kind in ("hybrid", "mtp") and source != "lookup"
    planning, source = (as_on_a_gpu(), "lookup") if source == "in place" else (nullcontext(), source)
    rng, replies, model = random.Random(kind + source), [], tiny_model(kind)
    draft = DraftSettings((source,), model if source == "model" else None)
    samplings = [CHATTER] if source == "lookup" else [GREEDY, CENSORED]
    with planning, running(model, context=256, parallel=3, ubatch=64, draft=draft) as server:
        assert server.inspect(lambda scheduler: isinstance(scheduler.drafter._rollback, InPlace)) == in_place
        for _ in range(3):
            asyncio.run(play(server, rng, replies, samplings))
            if rng.random() < 0.5:
                server.pause()
        # Together these outgrow the pool, which a recurrent model does not have.
        long = [request(ids(115, n), sampling=samplings[-n], max_tokens=45) for n in (0, 1)]
        replies += zip([list(each.prompt.tokens) for each in long], together(server, long), strict=True)
        totals = server.service.statistics
        assert 20 < totals.right_guesses < totals.guesses - 20 and totals.cancelled
        assert totals.parked or kind == "recurrent"
        assert any(reply.cached for _, reply in replies)
    with running(model, context=256) as plain:
        for prompt, reply in replies:
            for step in {rng.randrange(len(reply.ids)), len(reply.ids) - 1}:
                assert reply.drift(plain.cold(prompt + reply.ids[:step], max_tokens=1), step) < ROUNDING
