"""FastDeploy calls this entry point in each process that loads its models."""

from fastdeploy_ops._drop_in.replace import replace_ops
from fastdeploy_ops._drop_in.settings import Mode, switch

GROUP = "fastdeploy.model_register_plugins"


def register() -> None:
    if switch() is not Mode.OFF:
        replace_ops(reaches_every_process=False)
