"""`evaluate` measures how often a pressed model still finds what a text hides, and in how much memory."""

from fastdeploy_ops._needle.evaluation import Result, evaluate

__all__ = ["Result", "evaluate"]
