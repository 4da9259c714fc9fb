"""Chooses the host store for each model's KV of a new request, and finds its cached prefix."""

from collections.abc import Mapping
from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.prefixes import digests_of, shares_prefixes
from nebulajax.sched.state import Request, Store
from nebulajax.sched.states import kind_of

_PREFIX_WORTH = 0.5  # A host that has a whole prompt's KV may be this many batches fuller.


class StoreChoice(NamedTuple):
    store: Store
    tokens: int  # That the request needs pages for.
    cached_pages: list[int]  # The store has these pages of its prompt already.

    @property
    def has_room(self) -> bool:
        """Whether the request fits, with a page to spare for each that is there."""
        pages = self.store.pages
        needed = pages_for(self.tokens) - len(self.cached_pages) + len(self.store.requests)
        # Cached pages that nobody uses count as free, until this request shares them.
        return needed <= pages.free - pages.count_idle(self.cached_pages)


def choose_stores(
    fleet: Fleet, request: Request, tokens_needed: Mapping[Role, int]
) -> dict[Role, StoreChoice]:
    """For each model, the least busy host that has room, or a busier one that has the prefix."""

    def rank(choice: StoreChoice) -> tuple[bool, float]:
        cached_share = len(choice.cached_pages) * PAGE_TOKENS / len(request.tokens)
        return not choice.has_room, choice.store.load - _PREFIX_WORTH * cached_share

    chosen = {}
    for role, tokens in tokens_needed.items():
        choices = [
            StoreChoice(store, tokens, _find_prefix(request, store, tokens))
            for store in fleet.open_stores[role]
        ]
        chosen[role] = choices[0] if len(choices) == 1 else min(choices, key=rank)
    return chosen


def _find_prefix(request: Request, store: Store, tokens: int) -> list[int]:
    """The store's pages that begin the prompt. Its last token is left, for its logits."""
    if not shares_prefixes(request, store):
        return []
    digests = digests_of(request, store)
    if store.role is Role.TARGET and request.scores_prompt:
        return []
    pages = store.pages.find(digests[: (tokens - 1) // PAGE_TOKENS])
    return pages[: kind_of(store).usable_pages(request, store, len(pages))]
