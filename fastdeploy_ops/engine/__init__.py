"""An engine that serves Llama, Qwen and ERNIE checkpoints on this package's ops."""

from importlib.util import find_spec as _find_spec

for _name in ("huggingface_hub", "jinja2", "ml_dtypes", "safetensors", "transformers"):
    if _find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"The engine needs {_name}. Install this package with its extra `engine`.", name=_name
        )

from fastdeploy_ops.engine._llm import LLM
from fastdeploy_ops.engine._loading.checkpoint import CheckpointError
from fastdeploy_ops.engine._outputs import Completion, Delta, Stats
from fastdeploy_ops.engine._sampling import Sampling

__all__ = ["LLM", "CheckpointError", "Completion", "Delta", "Sampling", "Stats"]
