import contextlib

import pytest
from starlette.exceptions import HTTPException

from nebulajax.server.backlog import Backlog


def test_a_burst_is_refused_before_it_is_tokenized_and_places_come_back():
    backlog = Backlog(3, lambda: (9, 8))  # One waits in the engine.
    with contextlib.ExitStack() as burst:
        for _ in range(2):
            burst.enter_context(backlog.preparing("a"))
        with pytest.raises(HTTPException, match="429"):
            burst.enter_context(backlog.preparing("a"))
    for _ in range(3):
        with pytest.raises(ValueError), backlog.preparing("a"):
            raise ValueError("a bad request")
    assert backlog.refused == 1


def test_a_queue_that_one_client_has_filled_still_takes_anothers_request():
    backlog = Backlog(8, lambda: (1, 1))
    with contextlib.ExitStack() as burst:
        for client, taken in [("hog", 8), ("other", 2)]:
            for _ in range(taken):
                burst.enter_context(backlog.preparing(client))
            with pytest.raises(HTTPException, match="429"):
                burst.enter_context(backlog.preparing(client))
