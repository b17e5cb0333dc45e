"""The only way into drafting. For the engine's thread.

A step calls `propose`, decodes, samples, and then calls `take_back` for each chunk and `follow` for them all.
A guess decides only which logits are computed early. The request's own sampler chooses every token.
"""

import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keepwarm.drafting.choice import Choice, choose_alike, choose_freely
from keepwarm.drafting.costs import Costs, StepCosts
from keepwarm.drafting.followers.follower import Follower
from keepwarm.drafting.guesser import Guesser
from keepwarm.drafting.lookup import LONGEST_DRAFT
from keepwarm.drafting.memory import Memories
from keepwarm.drafting.reply import Reply, Stepped
from keepwarm.engine.context import Chunk
from keepwarm.engine.rollback import Rollback
from keepwarm.prompt import Tokens
from keepwarm.settings import DraftSettings

FORCED_GUESSES = 3  # llama-server's default
FOLLOWER_GUESSES = 7
_TRIAL_STEPS = 128  # a follower that does not pay is tried this often, since the text may have changed

Drafts = list[list[int]]  # for each chunk of a batch


class Limits(NamedTuple):
    """The engine's."""

    outputs: int  # rows of logits in a batch
    context: int


@dataclass
class _Step:
    guessers: list[Guesser | None]
    costs: StepCosts
    passes: int = 0
    guess_seconds: float = 0.0
    rollback_seconds: float = 0.0


class Drafter:
    def __init__(
        self,
        settings: DraftSettings,
        rollback: Rollback,
        limits: Limits,
        enders: Container[int],
        follower: Follower | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._settings, self._rollback, self._limits = settings, rollback, limits
        self._enders, self._follower, self._clock = enders, follower, clock
        self.most = 0 if settings.is_off else min(settings.most or LONGEST_DRAFT, rollback.most)
        self.looks_up = settings.sources is None or "lookup" in settings.sources or not follower
        self._is_forced = settings.is_forced and follower is not None
        self._follower_most = settings.most or (FORCED_GUESSES if self._is_forced else FOLLOWER_GUESSES)
        self._memories, self._costs = Memories(), Costs()
        self._guessers: dict[Reply, Guesser] = {}
        self._step: _Step | None = None
        self._running: list[Guesser | None] = []
        self._follower_idle = 0

    def propose(self, chunks: list[Chunk], replies: Sequence[Reply | None]) -> list[Chunk]:
        """Add guesses to a batch of streams. A chunk with no reply gets none."""
        self._step = None
        if not self.most or not any(replies):
            return chunks
        # A stream that is replaying tokens waits for the next step, so that it never falls further behind.
        guessers = [
            self._guesser(reply) if reply and chunk.position + 1 == len(reply.tokens) else None
            for chunk, reply in zip(chunks, replies, strict=True)
        ]
        if self._rollback.needs_one_length and not all(guessers):
            return chunks
        costs = self._costs.at(len(chunks), max(chunk.position for chunk in chunks))
        if not set(guessers) <= {None, *self._running}:
            costs.restart()
            self._running = [self._guessers.get(reply) if reply else None for reply in replies]
        self._step = step = _Step(guessers, costs)
        if not any(drafts := self._drafts(step, chunks)):
            return chunks
        started = self._clock()
        for chunk, draft in zip(chunks, drafts, strict=True):
            if draft:
                self._rollback.prepare(chunk.sequence)
        step.rollback_seconds = self._clock() - started
        return [chunk._replace(guesses=draft) for chunk, draft in zip(chunks, drafts, strict=True)]

    def take_back(self, chunk: Chunk, tokens: Tokens) -> int:
        """Remove the guesses that its job's `tokens` did not follow. Returns where the sequence stands."""
        if not chunk.guesses:
            return chunk.end
        end = max(len(tokens) - 1, chunk.end)
        if end == chunk.end + len(chunk.guesses):
            self._rollback.release(chunk.sequence)
            return end
        started = self._clock()
        end = self._rollback.take_back(chunk.sequence, chunk.position, end)
        if self._step:
            self._step.rollback_seconds += self._clock() - started
        return end

    def follow(self, steps: Sequence[Stepped], seconds: float) -> None:
        """Learn from a batch that took `seconds`, and tell the follower what stayed of it."""
        step, self._step = self._step, None
        if self._follower:
            self._follower.follow(steps)
        if not step:
            return
        for guesser in filter(None, step.guessers):
            guesser.score()
        if all(len(chunk.tokens) == 1 for chunk, _, _ in steps):
            guesses = sum(len(chunk.guesses) for chunk, _, _ in steps)
            sampled = sum(len(tokens) - chunk.end for chunk, tokens, _ in steps)
            step.costs.observe(
                seconds + step.rollback_seconds, guesses, sampled, step.passes, step.guess_seconds
            )

    def finish(self, reply: Reply) -> None:
        self._running = []
        if self._guessers.pop(reply, None) and self.looks_up:
            self._memories.remember(reply)

    def forget(self, chosen: Callable[[str], bool]) -> None:
        """Running requests lose the earlier replies too."""
        self._memories.forget(chosen)
        self._guessers = {
            reply: each for reply, each in self._guessers.items() if not chosen(reply.namespace)
        }
        self._running = []

    def _guesser(self, reply: Reply) -> Guesser:
        if reply not in self._guessers:
            self._guessers[reply] = Guesser(reply, self._memories.of(reply.namespace), self._enders)
        return self._guessers[reply]

    def _drafts(self, step: _Step, chunks: list[Chunk]) -> Drafts:
        """From the one source that promises more."""
        nothing: Drafts = [[] for _ in chunks]
        rows = self._limits.outputs - sum(len(chunk.tokens) for chunk in chunks)
        most = min(self.most, rows, self._limits.context - max(chunk.end for chunk in chunks))
        if most <= 0 or (step.costs.needs_plain_step and not self._is_forced):
            return nothing
        looked_up, drafts = self._look_up(step, most, rows) if self.looks_up else (None, nothing)
        if count := self._follower_count(
            step, min(most, self._follower_most, rows // len(chunks)), looked_up
        ):
            drafts = self._ask_follower(step, chunks, count)
        if self._rollback.needs_one_length:
            longest = max(map(len, drafts))
            drafts = [
                draft + [chunk.tokens[0]] * (longest - len(draft))
                for draft, chunk in zip(drafts, chunks, strict=True)
            ]
        return drafts

    def _look_up(self, step: _Step, most: int, rows: int) -> tuple[Choice | None, Drafts]:
        least = step.costs.least_chance
        found = [guesser.look_up(most, least) if guesser else ([], []) for guesser in step.guessers]
        chances, replays = [chances for _, chances in found], self._rollback.replays
        if not any(chances):
            return None, [[] for _ in found]
        if self._rollback.needs_one_length:
            choice = choose_alike(chances, step.costs, rows, replays, passes=False)
        else:
            choice = choose_freely(chances, step.costs, rows, replays)
        return choice, [tokens[:count] for (tokens, _), count in zip(found, choice.counts, strict=True)]

    def _follower_count(self, step: _Step, most: int, rival: Choice | None) -> int:
        if not self._follower or not most:
            return 0
        chances = [guesser.follower_chances(most) if guesser else [] for guesser in step.guessers]
        choice = choose_alike(chances, step.costs, most * len(chances), self._rollback.replays, passes=True)
        self._follower_idle += 1
        if rival and any(rival.counts) and rival.gain >= choice.gain:
            return 0
        if self._is_forced:
            return max(map(len, chances))
        return choice.counts[0] or int(self._follower_idle > _TRIAL_STEPS and any(chances))

    def _ask_follower(self, step: _Step, chunks: list[Chunk], count: int) -> Drafts:
        assert self._follower
        asked = {
            chunk.sequence: guesser for chunk, guesser in zip(chunks, step.guessers, strict=True) if guesser
        }
        started = self._clock()
        guesses = self._follower.guess(
            {sequence: each.reply.tokens for sequence, each in asked.items()}, count
        )
        step.passes, step.guess_seconds = (count, self._clock() - started) if guesses else (0, 0)
        self._follower_idle = 0
        for sequence, draft in guesses.items():
            asked[sequence].note_follower(draft)
        drafts = (guesses.get(chunk.sequence, []) for chunk in chunks)
        return [draft if len(draft) >= min(self._settings.least, count) else [] for draft in drafts]
