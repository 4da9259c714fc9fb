"""Who holds pages in the host store: admission, shared prefixes, growth and release."""

import collections
from collections.abc import Callable, Mapping

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.kv.prefixes import SharedPages, extend_digests
from nebulajax.protocol import Role
from nebulajax.sched.interface import Counters, Settings
from nebulajax.sched.policies.base import Policy
from nebulajax.sched.state import Request

_WORTH_WAITING_PAGES = 4


class Admission:
    """A request gains pages as it grows, and keeps them in place until it ends (appendix E.1)."""

    def __init__(self, settings: Settings, policy: Policy, counters: Counters) -> None:
        self.pages = {
            role: SharedPages(count, settings.cached_pages)
            for role, count in settings.host_pages.items()
        }
        self.queued: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self.active: dict[int, Request] = {}  # In order of admission.
        self.draining: set[Request] = set()  # Closed, but a copy may still touch their pages.
        self._max_active, self._policy = settings.max_active_requests, policy
        self._shares_prefixes, self._counters = settings.cached_pages > 0, counters
        self._promised: dict[bytes, Request] = {}  # Pages that a target's prefill will publish.

    def admit(self, lengths: Callable[[Request], Mapping[Role, int]]) -> list[Request]:
        """In order of arrival, while every active request could still grow by a page.

        One that waits for another's prefill keeps its place, and lets the rest pass.
        """
        admitted = []
        for request in self.queued.values():
            if len(self.active) >= self._max_active:
                break
            if request.awaited_digest in self._promised:
                continue
            needed = lengths(request)
            found = self._find_prefixes(request, needed)
            request.awaited_digest = self._worth_awaiting(request, len(found[Role.TARGET]))
            if request.awaited_digest in self._promised:
                continue
            if not self._has_room(needed, found) or not self._policy.admit(request):
                break
            self._adopt(request, found)
            self.reserve(request, needed)
            self.active[request.id] = request
            admitted.append(request)
        return [self.queued.pop(request.id) for request in admitted]

    def reserve(self, request: Request, lengths: Mapping[Role, int]) -> bool:
        """Grows each model's pages to hold `lengths` tokens, or else changes nothing."""
        missing = {
            role: count
            for role, length in lengths.items()
            if (count := pages_for(length) - len(request.kv[role].pages)) > 0
        }
        if any(count > self.pages[role].free for role, count in missing.items()):
            return False
        for role, count in missing.items():
            # A new list, since messages that are on their way share the old one.
            request.kv[role].pages = request.kv[role].pages + self.pages[role].take(count)
        return True

    def publish(self, request: Request, role: Role, length: int) -> None:
        """Offers other requests the first `length` tokens' KV, which the host store must hold."""
        if self._shares_prefixes:
            extend_digests(request.digests, request.tokens)
            digests = request.digests[: length // PAGE_TOKENS]
            self.pages[role].publish(request.kv[role].pages, digests)
            if role is Role.TARGET:
                self._withdraw_promises(request, digests)

    def close(self, request: Request) -> None:
        request.closed = True
        self.queued.pop(request.id, None)
        if self.active.pop(request.id, None):
            self._policy.dismiss(request)
        self.draining.add(request)
        self.release_if_retired(request)

    def release_if_retired(self, request: Request) -> None:
        if request.closed and not request.batches:
            self.draining.remove(request)
            self._policy.placement.forget(request)
            self._withdraw_promises(request, request.digests)
            for role, pages in self.pages.items():
                self.publish(request, role, request.kv[role].valid)
                pages.release(request.kv[role].pages)

    def _find_prefixes(
        self, request: Request, lengths: Mapping[Role, int]
    ) -> dict[Role, list[int]]:
        """The last token is always left, since its logits are needed."""
        if self._shares_prefixes:
            extend_digests(request.digests, request.tokens)
        found = {
            role: self.pages[role].find(request.digests[: (length - 1) // PAGE_TOKENS])
            for role, length in lengths.items()
        }
        return found | {Role.TARGET: []} if request.scores_prompt else found

    def _worth_awaiting(self, request: Request, found: int) -> bytes:
        """The digest of the next page that it could share, if that makes a long prefix."""
        page = max(found, _WORTH_WAITING_PAGES - 1)
        is_usable = page < min(len(request.digests), (len(request.tokens) - 1) // PAGE_TOKENS)
        return request.digests[page] if is_usable and not request.scores_prompt else b""

    def _has_room(self, lengths: Mapping[Role, int], found: Mapping[Role, list[int]]) -> bool:
        return all(
            pages_for(lengths[role]) - len(pages) + len(self.active)
            <= self.pages[role].free - self.pages[role].count_idle(pages)
            for role, pages in found.items()
        )

    def _adopt(self, request: Request, found: Mapping[Role, list[int]]) -> None:
        for role, pages in found.items():
            if pages:
                self.pages[role].share(pages)
                request.kv[role].pages, request.kv[role].valid = pages, len(pages) * PAGE_TOKENS
        shared = len(found[Role.TARGET])
        self._promised |= dict.fromkeys(request.digests[shared:], request)
        if request.cached_tokens is None:  # After a preemption it would count its own.
            request.cached_tokens = shared * PAGE_TOKENS
            self._counters.prompt_tokens += len(request.tokens)
            self._counters.cached_tokens += request.cached_tokens

    def _withdraw_promises(self, request: Request, digests: list[bytes]) -> None:
        for digest in digests:
            if self._promised.get(digest) is request:
                del self._promised[digest]
