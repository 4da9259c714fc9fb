"""Refuses a request from its bytes alone while the queue is full.

The HTTP library and the routes take several times as long, and an overloaded server would spend
more of its cores on refusing than on answering.
"""

import re

import msgspec

from nebulajax.server.backlog import Backlog
from nebulajax.server.errors import HttpFailure, openai_error
from nebulajax.server.http.access import merge_headers
from nebulajax.server.http.access_log import AccessLog, request_id_for
from nebulajax.server.http.gate import Gate

_HEAD = re.compile(rb"POST (/v1/(?:chat/)?completions) HTTP/1\.1\r\n(.*?)\r\n\r\n", re.DOTALL)


def shed(
    gate: Gate, backlog: Backlog, access_log: AccessLog, data: bytes, address: str
) -> tuple[bytes, bool] | None:
    """The reply, and whether to close. None unless `data` is one whole, plain request to refuse."""
    if not (backlog.is_filling and (head := _HEAD.match(data))):
        return None
    lines = (line.partition(b":") for line in head[2].split(b"\r\n"))
    headers = merge_headers((name, value) for name, _, value in lines)
    is_whole = headers.get(b"content-length") == b"%d" % (len(data) - head.end())
    if not is_whole or headers.keys() & {b"transfer-encoding", b"origin"}:
        return None
    path = head[1].decode()
    client = gate.admitted_client(path, headers, address)
    if client is None or not (refusal := backlog.refusal(client.name, 1)):
        return None
    request_id = request_id_for(headers)
    access_log.record("POST", path, 429, headers=headers, address=address, request_id=request_id)
    body = msgspec.json.encode(openai_error(HttpFailure(429, refusal.message)))
    closes = b"close" in headers.get(b"connection", b"").lower()
    reply = b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\n"
    reply += b"content-length: %d\r\nretry-after: %d\r\n" % (len(body), refusal.retry_s)
    reply += b"x-request-id: %s\r\n" % request_id
    return reply + b"connection: close\r\n" * closes + b"\r\n" + body, closes
