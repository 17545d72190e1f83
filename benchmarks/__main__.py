"""Time the ops beside their rivals and the bandwidth limit, on the GPU if Paddle has one."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import paddle
from paddle.base import core
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

import fastdeploy_ops
from benchmarks import (
    append_attention,
    attention,
    compression,
    experts,
    kv_cache,
    model,
    quantization,
    routing,
    step,
)
from benchmarks.sampling import filters, seeded
from benchmarks.speculative import gathers, proposers
from benchmarks.speculative import step as speculative_step
from benchmarks.support import timing
from benchmarks.support.case import Case
from benchmarks.support.inputs import BATCHES, VOCAB
from benchmarks.support.report import Figures, plot, table

MODULES = (
    step,
    gathers,
    speculative_step,
    proposers,
    filters,
    seeded,
    kv_cache,
    attention,
    append_attention,
    compression,
    model,
    quantization,
    routing,
    experts,
)
GROUPS = {group.__name__: group for module in MODULES for group in module.GROUPS}


def measure(case: Case, bandwidth: float, upstream_ops: list[str]) -> dict[str, float]:
    fastdeploy_ops.set_upstream_version(case.version)
    timers: dict[str, Callable[[timing.Call], float]] = {"ours, eager": timing.eager}
    if timing.on_gpu() and case.capturable:
        timers["ours, graph"] = timing.replayed
    times = {
        name: timer(case.caller()) - (timer(case.reset) if case.reset else 0)
        for name, timer in timers.items()
    }
    fastest = timing.replayed if timing.on_gpu() else timing.eager
    for name, rival in case.rivals.items():
        times[name] = fastest(rival)
    if case.stages and timing.on_gpu():  # On the CPU, noise would hide the small ops.
        totals = [fastest(case.after_reset(call)) for call in (lambda: None, *case.stages.values())]
        times |= {name: totals[i + 1] - totals[i] for i, name in enumerate(case.stages)}
    for name in upstream_ops:
        # Upstream's gathers fault on rows that are not a multiple of 16 bytes.
        if name.endswith(f"_{case.op.__name__}") and case.variant == f"V = {VOCAB}":
            times["upstream, eager"] = timing.eager(partial(core.eager._run_custom_op, name, *case.arguments))
    if case.bytes_moved:
        times["bandwidth limit"] = case.bytes_moved / bandwidth
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--batches", nargs="+", type=int, default=list(BATCHES))
    parser.add_argument("--upstream", type=Path, help="a library that registers FastDeploy's own gathers")
    parser.add_argument("--peers", type=Path, help="figures from `python -m benchmarks.peers`")
    parser.add_argument(
        "--output", type=Path, default=Path("benchmark-results"), help="folder for the results"
    )
    options = parser.parse_args()

    upstream_ops = (
        load_op_meta_info_and_register_op(str(options.upstream.resolve())) if options.upstream else []
    )
    peers = json.loads(options.peers.read_bytes()) if options.peers else {}
    bandwidth = timing.bandwidth()
    device = paddle.device.cuda.get_device_name() if timing.on_gpu() else "CPU"
    title = f"{device}, Paddle {paddle.__version__}, copies at {bandwidth / 1e3:,.0f} GB/s read plus written"
    print(title, flush=True)

    figures: Figures = {}
    for group in options.groups:
        for batch in options.batches:
            for case in GROUPS[group](batch):
                for series, time in measure(case, bandwidth, upstream_ops).items():
                    figures.setdefault(case.name, {}).setdefault(series, {})[batch] = time
    for name in figures.keys() & peers.keys():
        for peer, times in peers[name].items():
            figures[name][peer] = {int(batch): time for batch, time in times.items()}

    print(table(figures, options.batches))
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "figures.json").write_text(json.dumps({"device": title, "figures": figures}, indent=1))
    plot(figures, title, options.output / "figures.png")
    print(f"Wrote figures.json and figures.png to {options.output}")


if __name__ == "__main__":
    main()
