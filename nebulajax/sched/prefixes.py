"""The names under which requests share the KV of a common prefix."""

from nebulajax.kv.prefixes import extend_digests
from nebulajax.sched.state import Request, Store


def shares_prefixes(request: Request, store: Store) -> bool:
    """Whether it shares KV with others. Even with no prefix cache, the samples of a prompt do."""
    return store.shares_prefixes or request.origin.leader is not None


def digests_of(request: Request, store: Store) -> list[bytes]:
    """One for each of the request's whole pages in a store."""
    origin = request.origin
    family = request.id if origin.leader is None else origin.leader
    salt = origin.cache_key if store.shares_prefixes else str(family).encode()
    extend_digests(request.digests, request.keyed_tokens, salt)
    # A head's page depends on the token after it, and so takes the next page's digest.
    return request.digests[store.lag :] if store.lag else request.digests
