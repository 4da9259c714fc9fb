import contextlib

import pytest
from starlette.exceptions import HTTPException

from nebulajax.server.backlog import Backlog


def test_a_burst_is_refused_before_it_is_tokenized_and_places_come_back():
    backlog = Backlog(3, lambda: (9, 8))  # One waits in the engine.
    with contextlib.ExitStack() as burst:
        for _ in range(2):
            burst.enter_context(backlog.preparing())
        with pytest.raises(HTTPException, match="429"):
            burst.enter_context(backlog.preparing())
    for _ in range(3):
        with pytest.raises(ValueError), backlog.preparing():
            raise ValueError("a bad request")
    assert backlog.refused == 1
