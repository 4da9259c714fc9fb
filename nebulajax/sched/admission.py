"""Who holds pages in the host store: admission, growth and release."""

import collections
from collections.abc import Callable, Iterator, Mapping

from nebulajax.kv.pages import PageAllocator, pages_for
from nebulajax.protocol import Role
from nebulajax.sched.policies.base import Policy
from nebulajax.sched.state import Request


class Admission:
    """A request gains pages as it grows, and keeps them in place until it ends (appendix E.1)."""

    def __init__(self, host_pages: Mapping[Role, int], max_active: int, policy: Policy) -> None:
        self.pages = {role: PageAllocator(count) for role, count in host_pages.items()}
        self.queued: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self.active: dict[int, Request] = {}  # Oldest first.
        self.draining: set[Request] = set()  # Closed, but a copy may still touch their pages.
        self._max_active, self._policy = max_active, policy

    def admit(self, lengths: Callable[[Request], Mapping[Role, int]]) -> Iterator[Request]:
        """In order of arrival, while every active request could still grow by a page."""
        while self.queued and len(self.active) < self._max_active:
            request = next(iter(self.queued.values()))
            if not self._policy.admit(request):
                return
            if not self.reserve(request, lengths(request), headroom=len(self.active)):
                self._policy.dismiss(request)
                return
            self.active[request.id] = self.queued.pop(request.id)
            yield request

    def reserve(self, request: Request, lengths: Mapping[Role, int], headroom: int = 0) -> bool:
        """Grows each model's pages to hold `lengths` tokens, or else changes nothing."""
        missing = {
            role: count
            for role, length in lengths.items()
            if (count := pages_for(length) - len(request.kv[role].pages)) > 0
        }
        if any(count + headroom > self.pages[role].free for role, count in missing.items()):
            return False
        for role, count in missing.items():
            # A new list, since messages that are on their way share the old one.
            request.kv[role].pages = request.kv[role].pages + self.pages[role].take(count)
        return True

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
            for role, allocator in self.pages.items():
                allocator.release(request.kv[role].pages)
