"""A small package with FastDeploy's layout, its three ways to import an op, and its plugin hook."""

import re
import textwrap

from unittests.support.processes import ROOT

_GPU = "fastdeploy.model_executor.ops.gpu"
_FILES = {
    "fastdeploy/__init__.py": "",
    "fastdeploy/model_executor/__init__.py": "",
    "fastdeploy/model_executor/ops/__init__.py": "",
    "fastdeploy/model_executor/ops/gpu/__init__.py": """
        from .fastdeploy_ops import *

        static_op_min_p_sampling = min_p_sampling
    """,
    # In NumPy. `top_k_renorm_probs` has upstream's fault, and `speculate_clear_accept_nums` an invented one.
    "fastdeploy/model_executor/ops/gpu/fastdeploy_ops.py": """
        import numpy as np
        import paddle

        def min_p_sampling(probs, min_p):
            kept = probs.numpy()
            kept[kept < min_p.numpy()[:, None] * kept.max(1, keepdims=True)] = 0
            return paddle.to_tensor(kept, place=probs.place)

        def top_k_renorm_probs(probs, top_k):
            return probs

        def speculate_clear_accept_nums(accept_num, seq_lens_decoder):
            accept_num.copy_(paddle.to_tensor(accept_num.numpy() + 1, place=accept_num.place), True)

        def top_p_candidates(*arguments): return "theirs"
        def rejection_top_p_sampling(*arguments): return "theirs"
        def save_output(*arguments): return "theirs"
        def append_attention(*arguments): return "theirs"
        def paged_attention(*arguments): return "theirs"
    """,
    "fastdeploy/by_name.py": f"from {_GPU} import append_attention, min_p_sampling, top_p_candidates",
    "fastdeploy/by_alias.py": f"from {_GPU} import min_p_sampling as min_p_gpu",
    "fastdeploy/per_call.py": f"""
        def candidates():
            from {_GPU} import top_p_candidates
            return top_p_candidates
    """,
    "fastdeploy/after_the_hook.py": f"from {_GPU} import min_p_sampling",
    "fastdeploy/model_executor/models/__init__.py": """
        from importlib.metadata import entry_points
        from fastdeploy import by_alias, by_name, per_call

        for plugin in entry_points(group="fastdeploy.model_register_plugins"):
            plugin.load()()
    """,
}


def write_stand_in(folder, version="2.3.0"):
    """Also registers the entry point that pyproject.toml declares, in case this checkout is not installed."""
    group, name, target = re.search(
        r'entry-points\."(.+)"\]\n(\w+) = "(.+)"', (ROOT / "pyproject.toml").read_text()
    ).groups()
    files = _FILES | {
        "fastdeploy_ops-0.dist-info/METADATA": "Name: fastdeploy-ops\nVersion: 0\n",
        "fastdeploy_ops-0.dist-info/entry_points.txt": f"[{group}]\n{name} = {target}\n",
    }
    if version:
        files["fastdeploy_gpu-0.dist-info/METADATA"] = f"Name: fastdeploy-gpu\nVersion: {version}\n"
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(textwrap.dedent(text))
