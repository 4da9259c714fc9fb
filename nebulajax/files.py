"""Text files as people save them."""


def decode_text(raw: bytes) -> str:
    """UTF-8, with or without a byte-order mark, or UTF-16 with one."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
