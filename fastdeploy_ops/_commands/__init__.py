"""This package holds the commands of `python -m fastdeploy_ops`."""
