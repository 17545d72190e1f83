"""The observer watches the calls that our ops serve in a test server, so a test can show what happened."""

import json
import os
from pathlib import Path

import paddle

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.model import machete
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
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


def observe(folder, records):
    folder, serve = Path(folder), OpReplacement.serve

    def scenario():
        return (folder / "scenario").read_text() if (folder / "scenario").exists() else "start"

    def traced(self, arguments, keywords):
        if names := TRACED.get(self.tally.name):
            form = self._form or self._settle(arguments, keywords)
            call = dict(zip(form.parameters, self._in_order(form, arguments, keywords), strict=True))
            line = {"scenario": scenario(), "op": form.op} | {name: _listed(call[name]) for name in names}
            with (folder / f"trace-{os.getpid()}").open("a") as trace:
                trace.write(json.dumps(line) + "\n")
        return serve(self, arguments, keywords)

    if "FASTDEPLOY_OPS_TEST_MACHETE" in os.environ:
        after_import(machete.MODULE, _pack_as_on_hopper)
    if side := os.environ.get("FASTDEPLOY_OPS_TEST_STEPS"):
        from unittests.real_fastdeploy.step_tracer import trace_steps

        trace_steps(folder, scenario, side)
        return
    OpReplacement.serve = traced
    if records:
        from unittests.real_fastdeploy.recorder import record_calls

        record_calls(folder, scenario)
