"""Workers on a Ray cluster. Ray places them, says if a host lives, and carries KV between hosts."""
