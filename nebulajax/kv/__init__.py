"""Where KV lives: pages, banks, the host store, the device pool and the copies between."""
