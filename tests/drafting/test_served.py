"""What drafting must not change, and what it must not reveal."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from keepwarm.cache import placement
from keepwarm.drafting.lookup import Lookup
from keepwarm.engine.context import Context
from keepwarm.errors import EngineFailure
from keepwarm.sampling.gbnf import Gbnf
from keepwarm.scheduler import completion
from keepwarm.settings import DraftSettings, Sampling
from tests.drafting.support import as_on_a_gpu
from tests.support.service import ROUNDING, ids, running

LOOKUP = DraftSettings(("lookup",))


@pytest.fixture(scope="module")
def server(tiny_model):
    with ExitStack() as stack:
        with as_on_a_gpu():
            harness = stack.enter_context(running(tiny_model("hybrid"), draft=LOOKUP))
        yield harness


def forced(server, tokens):
    return Gbnf(server.service.vocabulary, "root ::= " + " ".join(f"<[{token}]>" for token in tokens))


def says(server, tokens, prompt, **options):
    return server.ask(prompt, constraint=forced(server, tokens), max_tokens=len(tokens), **options).finished


def test_the_sampler_runs_once_for_each_token_so_its_draws_are_the_same(server, free_guesses, monkeypatch):
    words = ids(3, 0)
    sampling = Sampling(
        temperature=0.5, presence_penalty=0.3, repeat_last_n=2, logit_bias=dict.fromkeys(words, 20)
    )
    plain = server.ask(ids(20, 1), sampling=replace(sampling, seed=7), max_tokens=80)
    sampler = completion.Sampler
    monkeypatch.setattr(
        completion,
        "Sampler",
        lambda vocabulary, asked, *more: sampler(vocabulary, replace(asked, seed=7), *more),
    )
    drafted = server.ask(ids(20, 1), sampling=sampling, max_tokens=80)
    assert plain.finished.guesses == 0 < drafted.finished.right_guesses < drafted.finished.guesses
    assert drafted.ids == plain.ids and len(set(plain.ids)) > 1


def test_a_stop_string_and_a_limit_hold_in_the_middle_of_a_draft(server, free_guesses):
    text = list(server.service.vocabulary.encode(" one two three four five six seven eight nine ten" * 2))
    stopped = server.ask(text + text[:3], constraint=forced(server, text[3:]), max_tokens=50, stop=("eight",))
    assert "".join(token.text for token in stopped.tokens) == " four five six seven "
    assert stopped.finished.right_guesses < stopped.finished.guesses
    # The tree has what was sampled, less the last token, and none of the guesses past it.
    assert server.inspect(lambda scheduler: list(scheduler.cache.slots[0].tokens)) == text + text[:7]
    limited = server.ask(text + text[:3], constraint=forced(server, text[3:]), max_tokens=4)
    assert limited.ids == text[3:7] and limited.finished.right_guesses == limited.finished.guesses > 0


def test_a_reply_that_ends_in_a_replayed_draft_costs_the_next_turn_only_that_draft(tiny_model, free_guesses):
    with running(tiny_model("hybrid"), draft=LOOKUP) as server:
        text = list(server.service.vocabulary.encode(" one two three four five six seven eight nine ten" * 2))
        server.ask(text + text[:3], constraint=forced(server, text[3:]), max_tokens=50, stop=("eight",))
        reply = server.ask(longer := text + text[:8])
        assert len(text) + 3 < reply.cached < len(text) + 7 and reply.drift(server.cold(longer)) < ROUNDING


def test_checkpoints_taken_just_after_a_rollback_restore_exactly(server, free_guesses, monkeypatch):
    """Every step leaves one. The text jumps after each twelfth token, where a guess is then wrong."""
    monkeypatch.setattr(placement, "REPLY_STRIDE_TOKENS", 1)
    prompt = ids(60, "copied")
    text = [token for start in (0, 30, 15, 45, 3) for token in prompt[start : start + 12]]
    finished = says(server, text, prompt, namespace="jumps")
    assert 10 < finished.right_guesses < finished.guesses
    for length in (48, 36, 24, 12):
        server.ask(ids(10, length))  # takes the only slot
        longer = prompt + text[:length] + ids(1, length)
        reply = server.ask(longer, namespace="jumps")
        assert reply.evaluated == 1 and reply.drift(server.cold(longer)) < ROUNDING


def test_earlier_replies_help_only_their_own_namespace_until_it_is_cleared(server, free_guesses):
    secret = ids(40, "secret")
    assert says(server, secret, ids(10, 1), namespace="a").right_guesses == 0
    assert says(server, secret, ids(10, 2), namespace="b").right_guesses == 0
    assert says(server, secret, ids(10, 3), namespace="a").right_guesses > 20
    assert says(server, secret, ids(10, 4), namespace="a", reuse=False).right_guesses == 0
    asyncio.run(server.service.cache.clear("a".__eq__))
    assert says(server, secret, ids(10, 5), namespace="a").right_guesses == 0
    assert says(server, secret, ids(10, 6), namespace="b").right_guesses > 20


def test_a_fault_in_the_drafter_costs_no_request(server, free_guesses, monkeypatch):
    monkeypatch.setattr(Lookup, "guesses", lambda self: 1 / 0)
    assert len(server.ask(ids(10, 0) * 3, max_tokens=10).ids) == 10


def test_a_request_goes_on_without_guesses_if_their_batch_fails(server, free_guesses, monkeypatch):
    def fragile(context, chunks, decode=Context.decode):
        if any(chunk.guesses for chunk in chunks):
            raise EngineFailure("out of memory")
        return decode(context, chunks)

    monkeypatch.setattr(Context, "decode", fragile)
    text = ids(10, 0) * 5
    assert says(server, text[30:], text[:30]).generated_tokens == 20


def test_guesses_stop_at_the_end_of_the_context(tiny_model, free_guesses):
    with running(tiny_model("dense"), context=256, draft=LOOKUP) as small:
        text = ids(10, 0) * 30
        finished = says(small, text[200:], text[:200])
    assert finished.reason == "length" and finished.generated_tokens == 57 and finished.right_guesses > 40
