"""Who may call the server, and as whom: keys, web pages, host names and proxies."""

import contextlib
import dataclasses
import hashlib
import hmac
import ipaddress
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Headers = Mapping[bytes, bytes]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Client(NamedTuple):
    name: str = ""  # The engine is shared fairly between names.
    tenant: str = ""  # Each has a prefix cache of its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Access:
    api_keys: Sequence[str] = dataclasses.field(default=(), repr=False)
    admin_keys: Sequence[str] = dataclasses.field(default=(), repr=False)
    origins: Sequence[str] = ()  # Of the web pages that may call it.
    hosts: Sequence[str] = ()  # The names that it answers to, beside loopback's.
    proxies: Sequence[Network] = ()  # Whose `X-Forwarded-For` is believed.

    def allows_origin(self, headers: Headers) -> bool:
        """A browser sends a simple POST for any page, and only hides the reply from it."""
        if b"origin" not in headers or "*" in self.origins:
            return True
        origin = headers[b"origin"].decode("latin-1")
        is_our_own = origin.partition("://")[2].encode("latin-1") == headers.get(b"host")
        return is_our_own or origin in self.origins

    def allows_host(self, headers: Headers) -> bool:
        """A page can point its own name at 127.0.0.1, and then counts as the server's own."""
        if b"host" not in headers or "*" in self.hosts or self.api_keys:
            return True
        name = host_name(headers[b"host"].decode("latin-1"))
        return name in self.hosts or is_loopback(name) or name in ("0.0.0.0", "::")

    def is_admin(self, headers: Headers) -> bool:
        return _find_key(headers, self.admin_keys) is not None

    def identify(self, headers: Headers, address: str) -> Client | None:
        """None if a key is needed, and the request has none of them."""
        number = _find_key(headers, self.api_keys)
        if self.api_keys and number is None:
            return None
        if number is None:
            return Client(self.true_address(headers, address))
        # Not its number, which another key may have when a prefix is next read from disk.
        tenant = hashlib.sha256(self.api_keys[number].encode()).hexdigest()
        if len(self.api_keys) > 1:
            return Client(f"key {number}", tenant)
        return Client(self.true_address(headers, address), tenant)

    def true_address(self, headers: Headers, address: str) -> str:
        """Each proxy adds its caller at the end. Whatever lies before those, a client made up."""
        forwarded = headers.get(b"x-forwarded-for", b"").decode("latin-1").split(",")
        for caller in reversed(forwarded):
            if not caller.strip() or not self._is_a_proxy(address):
                break
            address = host_name(caller.strip())
        return address

    def _is_a_proxy(self, address: str) -> bool:
        parsed = _parse_address(address)
        return parsed is not None and any(parsed in network for network in self.proxies)


def merge_headers(lines: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """By their names in lower case. One that is repeated becomes a list, as in HTTP."""
    merged: dict[bytes, bytes] = {}
    for name, value in lines:
        earlier = merged.get(name.lower())
        merged[name.lower()] = value.strip() if earlier is None else earlier + b"," + value.strip()
    return merged


def host_name(authority: str) -> str:
    """Without its port, its brackets or a final dot, and in lower case."""
    if _parse_address(authority) is None:
        with contextlib.suppress(ValueError):
            if "@" not in authority and (name := urllib.parse.urlsplit(f"//{authority}").hostname):
                return name.removesuffix(".")
    return authority


def is_loopback(name: str) -> bool:
    address = _parse_address(name)
    return address.is_loopback if address else f".{name}".endswith(".localhost")


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _find_key(headers: Headers, keys: Sequence[str]) -> int | None:
    """The place among `keys` of the one that was sent, in OpenAI's way or Anthropic's."""
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    sent = [bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    for given in sent:
        for number, key in enumerate(keys):
            if hmac.compare_digest(given, key.encode()):
                return number
    return None
