"""The commands of `python -m fastdeploy_ops`."""
