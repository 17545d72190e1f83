"""Up to 2.5, each step of FastDeploy's warm-up ends with an op of its old scheduler, most of which we lack.

The default scheduler reads nothing that those ops write, and the warm-up has all its blocks from the start.
"""

from types import ModuleType
from typing import Any

from fastdeploy_ops._drop_in.replace import is_standalone


def adapt(runner_module: ModuleType) -> None:
    step = getattr(runner_module, "step_cuda", None)
    if step is None or not is_standalone():
        return

    def step_under_the_old_scheduler(*arguments: Any) -> None:
        # Some options turn the default scheduler off, after this module's import.
        if not runner_module.envs.ENABLE_V1_KVCACHE_SCHEDULER:
            step(*arguments)

    vars(runner_module).update(step_cuda=step_under_the_old_scheduler)
