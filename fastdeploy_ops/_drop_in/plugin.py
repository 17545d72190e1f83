"""FastDeploy calls this entry point in each process that loads its models."""

from fastdeploy_ops._drop_in.replace import plan_after_import, replace_ops
from fastdeploy_ops._drop_in.settings import PRESS, SWITCH, Mode, press_text, switch

GROUP = "fastdeploy.model_register_plugins"


def register() -> None:
    if switch() is not Mode.OFF:
        replace_ops(reaches_every_process=False)
    elif press_text() and not plan_after_import():
        raise ValueError(f"{PRESS}: a press needs our ops, so expected {SWITCH}=swap, got off")
