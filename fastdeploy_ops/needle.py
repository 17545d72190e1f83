"""Evaluating presses: how often a model still finds what is hidden in a text, and in how much memory."""

from fastdeploy_ops._needle.evaluation import Result, evaluate

__all__ = ["Result", "evaluate"]
