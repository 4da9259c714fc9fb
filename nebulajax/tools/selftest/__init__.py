"""`nebulajax selftest`: tries a config on the devices that are there."""
