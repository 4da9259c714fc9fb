"""Models that are hashes, so that a wrong, stale or misplaced KV entry shows at once.

An entry is a hash of all the tokens up to it, and a choice is a function of that and the row's key.
"""

from collections.abc import Mapping

from nebulajax.kv.pages import Span
from nebulajax.protocol.messages import NOT_FINITE, Job, Limits, Role
from nebulajax.sched.interface import Submit
from nebulajax.sim.device import FakeSlot
from nebulajax.sim.faults.fake_states import RingedMemory, State
from nebulajax.sim.faults.world import Memory, World

VOCAB = 40


class KilledError(Exception):
    """A job met a request that kills workers."""


def entries_of(tokens: list[int], entry: int = 0) -> list[int]:
    return [entry := hash((entry, token)) for token in tokens]


def choice(entry: int, key: int) -> int:
    """Every third request says little else than 4 and 5, which gives lookup something to find."""
    value = hash((entry, key))
    return 4 + (value % 8 == 0) if key % 3 == 2 else value % VOCAB


def plain_decoding(request: Submit) -> list[int]:
    entry = entries_of(request.keyed_prompt)[-1]
    output: list[int] = []
    while len(output) < request.max_tokens and request.stop_token_ids.isdisjoint(output[-1:]):
        output.append(choice(entry, request.request))
        (entry,) = entries_of(output[-1:], entry)
    return output


class HashModels:
    """Every job checks all the KV that it reads."""

    def __init__(
        self, world: World, limits: Mapping[Role, Limits], target_store: Memory | None
    ) -> None:
        """`target_store` is for a head in a pool, which is given `feature_spans` to read there."""
        self.caches = {role: _cache_for(model) for role, model in limits.items()}
        self.feature_spans: list[Span] = []
        self._world = world
        self._limits = limits
        self._target_store = target_store

    def read(self, role: Role, slot: FakeSlot, start: int, end: int) -> None:
        lag = self._limits[role].lag
        if role is Role.TARGET:
            _check_images(slot, start, end)
        if start < end:
            entry = self._before(role, Job.PREFILL, slot, start, end)
            tokens = slot.keyed_tokens[start + lag : end + lag]
            self._write(role, slot, start, entries_of(tokens, entry))

    def draft(self, slot: FakeSlot, start: int, count: int) -> list[int]:
        world = self._world
        limits = self._limits[Role.DRAFT]
        unread = slot.keyed_tokens[start + limits.lag :]
        assert len(unread) <= limits.catch_up
        owner = Role.DRAFT if limits.has_kv else Role.TARGET
        entry = self._before(owner, Job.DRAFT, slot, start, start + len(unread))
        entries = entries_of(unread, entry)
        proposals: list[int] = []
        for _ in range(count):
            entries += entries_of(proposals[-1:], entries[-1])
            is_wrong = world.random.random() > world.agreement
            proposals.append((choice(entries[-1], slot.join.sampling.key) + is_wrong) % VOCAB)
        # In the target's cache, none of the draft's entries may last.
        self._write(owner, slot, start, entries if limits.has_kv else [~entry for entry in entries])
        return proposals

    def verify(self, slot: FakeSlot, proposals: list[int]) -> list[int]:
        world = self._world
        key = slot.join.sampling.key
        length = len(slot.tokens)
        assert len(proposals) <= self._limits[Role.TARGET].most_proposals
        entry = self._before(Role.TARGET, Job.VERIFY, slot, length - 1, length)
        entries = entries_of([slot.tokens[-1], *proposals], entry)
        self._write(Role.TARGET, slot, length - 1, entries)

        broken_at = world.not_finite.get(key)
        chosen = [
            NOT_FINITE if position == broken_at else choice(entry, key)
            for position, entry in enumerate(entries, length)
        ]
        if key in world.undecided:
            del chosen[world.random.randint(0, len(chosen)) :]
        return chosen

    def _before(self, role: Role, job: Job, slot: FakeSlot, start: int, end: int) -> int:
        """Checks what a job reads for positions `start` to `end`. Returns the entry to build on."""
        world = self._world
        key = slot.join.sampling.key
        if world.killers.get(key) is job:
            raise KilledError
        limits = self._limits[role]
        truth = world.entries[key]
        context = self.caches[role].context(slot.pages[role], start)
        assert context == truth[limits.lag : limits.lag + start], "a job read wrong KV"
        if not limits.lag:
            return context[-1] if context else 0

        # A head's features are the target's entries.
        if self._target_store:
            span = self.feature_spans.pop(0)
            features = self._target_store.read(span.host_pages, span.start, span.end)
        else:
            features = self.caches[Role.TARGET].read(slot.pages[Role.TARGET], start, end)
        assert features == truth[start:end], "a head read wrong features"
        world.features_read += len(features)
        return features[0]

    def _write(self, role: Role, slot: FakeSlot, start: int, entries: list[int]) -> None:
        limits = self._limits[role]
        cache = self.caches[role]
        pages = slot.pages[role]
        assert start + len(entries) <= limits.context
        cache.write(pages, start, entries)
        if limits.is_recurrent:
            state = cache.states.get(pages[0], State())
            context = cache.context(pages, start)
            cache.states[pages[0]] = state.advanced(context, entries, limits.depth + 1)


def _check_images(slot: FakeSlot, start: int, end: int) -> None:
    """A fake image's vectors are its digest."""
    for span in slot.join.images:
        if span.start < end and start < span.end:
            assert slot.vectors.get(span.start) == span.digest, "a chunk lacks an image's vectors"
            is_alone = span.start <= start and end == span.end
            assert is_alone or not span.is_whole, "a chunk cut through a whole image"


def _cache_for(limits: Limits) -> Memory:
    if limits.ring_pages:
        return RingedMemory(limits)
    return Memory(limits.state_capacity + limits.pages)
