"""The observer watches the calls that our ops serve in a test server, so a test can show what happened."""

import json
import os
import sys
from pathlib import Path

import paddle

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.model import machete
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._upstream.modules import SCHEDULER_MODULE
from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP

# The ops whose calls are traced, and the arguments that are kept of each.
TRACED = {
    PLAN_OP: ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time"),
    "speculate_set_stop_value_multi_seqs": ("accept_num", "seq_lens"),
    "speculate_update": ("accept_num", "seq_lens_this_time"),
    "swap_cache_all_layers": ("mode", "swap_block_ids_gpu"),
}


def _listed(value):
    return value.numpy().ravel().tolist() if paddle.is_tensor(value) else value


def _pack_as_on_hopper(module):
    """Paddle lacks the 16-bit kernels that FastDeploy would quantise with."""
    quantize = module.quantize_weights

    def in_float32(weight, *arguments, **keywords):
        codes, scales = quantize(weight.astype("float32"), *arguments, **keywords)
        return codes, scales.astype(weight.dtype)

    vars(module).update(_ENABLE_MACHETE=True, quantize_weights=in_float32)


def _blocks_of(manager):
    """A block is held by the prefix cache or by one request. `decoding` counts the requests with output."""
    cache = manager.cache_manager
    shared = [node.block_id for node in cache.node_map.values() if node.has_in_gpu]
    own = [
        block for request in manager.running for block in request.block_tables[request.num_cached_blocks :]
    ]
    decoding = sum(bool(request.output_token_ids) for request in manager.running)
    counts = {"running": len(manager.running), "decoding": decoding}
    return counts | {"free": sorted(cache.gpu_free_block_list), "held": shared + own}


def observe(folder, records):
    folder, serve = Path(folder), OpReplacement.serve

    def scenario():
        return (folder / "scenario").read_text() if (folder / "scenario").exists() else "start"

    def write(op, fields):
        with (folder / f"trace-{os.getpid()}").open("a") as trace:
            trace.write(json.dumps({"scenario": scenario(), "op": op} | fields) + "\n")

    def watch_scheduler(module):
        latest = [None]

        def note(manager, *_, **__):
            # Only `schedule` holds the lock here.
            if sys._getframe(2).f_code.co_name == "schedule" and (state := _blocks_of(manager)) != latest[0]:
                latest[0] = state
                write("scheduler", state)

        after_method(module.ResourceManagerV1, "update_metrics", note)

    def traced(self, arguments, keywords):
        if names := TRACED.get(self.tally.name):
            call = self.by_name(arguments, keywords)
            write(self.tally.name, {name: _listed(call[name]) for name in names})
        return serve(self, arguments, keywords)

    if "FASTDEPLOY_OPS_TEST_MACHETE" in os.environ:
        after_import(machete.MODULE, _pack_as_on_hopper)
    if side := os.environ.get("FASTDEPLOY_OPS_TEST_STEPS"):
        from unittests.real_fastdeploy.step_tracer import trace_steps

        trace_steps(folder, scenario, side)
        return
    OpReplacement.serve = traced
    if "FASTDEPLOY_OPS_PRESS" in os.environ:
        after_import(SCHEDULER_MODULE, watch_scheduler)
    if records:
        from unittests.real_fastdeploy.recorder import record_calls

        record_calls(folder, scenario)
