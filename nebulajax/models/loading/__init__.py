"""From a model's name to its checked weights: the hub, folders, file formats and tensor names."""
