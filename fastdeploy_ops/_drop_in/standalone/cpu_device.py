"""This module answers FastDeploy's questions about the GPU, so it takes its CUDA path on CPU tensors."""

import os
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.standalone.overlay import Overlay
from fastdeploy_ops._library import share_threads_with_paddle

# The cache takes no more of the free memory than this, since other programs share it.
_CACHE_SHARE = 0.25
_PROFILED_TOKENS_PER_SLOT = 8


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


class _FinishedEvent:
    """On the CPU a call returns when its work is done."""

    __init__ = record = synchronize = _nothing

    def query(self) -> bool:
        return True


class _HostPlace(paddle.CPUPlace):
    """This place stands for a GPU's memory, and for pinned memory."""

    def __init__(self, device_id: int = 0) -> None:
        super().__init__()


def _moved(tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """A move between the host and a GPU makes a copy, and FastDeploy relies on that."""
    return tensor.detach().clone()


def _adapt_paddle() -> None:
    device, cuda, set_device = paddle.device, paddle.device.cuda, paddle.device.set_device
    # As sm_80, FastDeploy chooses none of its kernels for newer cards.
    card = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=0, multi_processor_count=os.cpu_count())
    for module in (device, cuda):
        vars(module).update(
            get_device_properties=lambda device=None: card,
            get_device_capability=lambda device=None: (card.major, card.minor),
            **dict.fromkeys(("synchronize", "empty_cache"), _nothing),
            **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_reserved"), _nothing),
            **dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda device=None: 0),
            **dict.fromkeys(("memory_reserved", "max_memory_reserved"), lambda device=None: 0),
        )
    vars(cuda).update(Event=_FinishedEvent, create_event=_FinishedEvent)
    vars(device).update(set_device=lambda device: set_device("cpu"))
    vars(paddle).update(set_device=device.set_device, CUDAPlace=_HostPlace, CUDAPinnedPlace=_HostPlace)
    vars(paddle.base.core).update(
        default_cuda_generator=lambda device: paddle.base.core.default_cpu_generator()
    )
    for method in ("cpu", "cuda", "pin_memory"):
        setattr(Tensor, method, _moved)


def _adapt_platform(module: ModuleType) -> None:
    platform = module.CUDAPlatform()
    platform.is_cuda = platform.available = lambda: True
    vars(module).update(_current_platform=platform)


def _profile_briefly(runner: Any, limits: Any) -> None:
    """The runner sets itself up in its profile run, which at full size would take a CPU minutes."""
    most_tokens = limits.max_num_batched_tokens
    limits.max_num_batched_tokens = min(most_tokens, _PROFILED_TOKENS_PER_SLOT * limits.max_num_seqs)
    try:
        runner.profile_run()
    finally:
        limits.max_num_batched_tokens = most_tokens


def cache_bytes(worker: Any) -> int:
    """Return room for every slot at its full length, within a share of the free memory."""
    import psutil  # It comes with the `fastdeploy` extra, which a program that only calls ops need not have.

    config = worker.fd_config
    _profile_briefly(worker.model_runner, config.scheduler_config)
    slot_blocks = -(-config.model_config.max_model_len // config.cache_config.block_size)
    blocks = config.scheduler_config.max_num_seqs * (slot_blocks + config.cache_config.enc_dec_block_num)
    share = psutil.virtual_memory().available * _CACHE_SHARE / config.parallel_config.tensor_parallel_size
    # FastDeploy divides by a block's size at two bytes for each number.
    if config.model_config.dtype == "float32":
        share /= 2
    return int(min(blocks * worker.cal_theortical_kvcache(), share))


def _adapt_worker(module: ModuleType) -> None:
    # Only the worker hears of CUDA, since Paddle itself must know that it has none.
    vars(module).update(
        paddle=Overlay(paddle, device=Overlay(paddle.device, is_compiled_with_cuda=lambda: True))
    )
    init_device, load_model = module.GpuWorker.init_device, module.GpuWorker.load_model

    def init_threads_and_device(worker: Any) -> None:
        ranks = worker.parallel_config.tensor_parallel_size
        if ranks > 1:
            os.environ.setdefault(
                "FASTDEPLOY_OPS_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // ranks, 1))
            )
        share_threads_with_paddle()
        init_device(worker)
        worker.model_runner.device = "cpu"

    def load_with_plain_attributes(worker: Any) -> None:
        load_model(worker)
        # Paddle finds these through a slow `__getattr__`, and drops such a copy when one is assigned again.
        for layer in worker.get_model().sublayers(include_self=True):
            vars(layer).update(layer._parameters | layer._sub_layers)

    module.GpuWorker.load_model = load_with_plain_attributes
    module.GpuWorker.init_device = init_threads_and_device
    module.GpuWorker.determine_available_memory = cache_bytes


def adapt() -> None:
    # A step reads every weight, which is faster from huge pages. The workers inherit this.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    _adapt_paddle()
    after_import("fastdeploy.platforms", _adapt_platform)
    after_import("fastdeploy.worker.gpu_worker", _adapt_worker)
