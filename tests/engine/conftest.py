import pytest

from tests.support import engines


@pytest.fixture(scope="package")
def plain(qwen):
    """Decoding with no draft and no prefix cache: the oracle for every feature."""
    with engines.start(qwen, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="package")
def self_draft(qwen):
    """The target as its own draft forces long accepted runs. Two workers a pool."""
    with engines.start(
        qwen, qwen, depth=5, draft_workers=2, target_workers=2, policy="paper"
    ) as llm:
        yield llm
