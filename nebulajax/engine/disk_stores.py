"""Gives each model's host store its place in `kv_cache_dir`."""

from nebulajax import caches
from nebulajax.config import Config
from nebulajax.engine.host import Host
from nebulajax.kv.disk import PrefixFolder, StoreOnDisk, most_pages_of_a_prefix
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.plan import Plan
from nebulajax.protocol.messages import Role
from nebulajax.protocol.start import Setup
from nebulajax.version import source_digest


def open_prefix_folder(config: Config) -> PrefixFolder | None:
    if config.kv_cache_dir is None:
        return None
    return PrefixFolder(config.kv_cache_dir, int(config.kv_cache_dir_gb * 1e9))


def stores_on_disk(folder: PrefixFolder, plan: Plan, host: Host) -> dict[Role, StoreOnDisk]:
    setups = {setup.role: setup for worker in plan.workers for setup in worker.start.setups}
    with_kv = {role: setup for role, setup in setups.items() if setup.limits.has_kv}
    page_bytes = [PAGE_TOKENS * setup.token_bytes for setup in with_kv.values()]
    most_pages = most_pages_of_a_prefix(folder, page_bytes)
    fingerprints = plan.workers[0].fingerprints or {}
    stores = {}
    for role, setup in with_kv.items():
        # A draft's KV may depend on the target's tokens or features.
        sources = dict.fromkeys([Role.TARGET, role])
        facts = [(fingerprints.get(source), _arithmetic_of(setups[source])) for source in sources]
        model = caches.name_for(role, facts, source_digest())
        stores[role] = StoreOnDisk(folder, host.view(role), model, setup.state_bytes, most_pages)
    return stores


def _arithmetic_of(setup: Setup) -> tuple[object, ...]:
    """All that a model's KV depends on, besides its files and the tokens."""
    weights = setup.weights
    types = setup.dtype, setup.kv_dtype, setup.is_exact, weights.kv_scales
    return weights.fingerprint, types, setup.card.platform, setup.shards, setup.state_bytes
