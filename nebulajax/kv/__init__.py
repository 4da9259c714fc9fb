"""Where KV lives: pages, banks, the host store, the device cache and the copies between."""
