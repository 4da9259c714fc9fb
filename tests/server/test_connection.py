import asyncio
from unittest import mock

from nebulajax.server.http.connection import GatheringTransport


def test_a_turns_writes_go_as_one_and_closing_loses_none():
    inner = mock.Mock(**{"is_closing.return_value": False})

    async def reply():
        transport = GatheringTransport(inner)
        transport.write(b"head ")
        transport.write(b"body")
        await asyncio.sleep(0)
        transport.write(b"end")
        transport.close()

    asyncio.run(reply())
    calls = [each for each in inner.mock_calls if each != mock.call.is_closing()]
    assert calls == [mock.call.write(b"head body"), mock.call.write(b"end"), mock.call.close()]
