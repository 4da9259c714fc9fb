"""`nebulajax check`: compiles a config for devices that are not there."""
