"""Time the ops beside their rivals and the bandwidth limit, on the GPU if Paddle has one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from paddle.base import core
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

import fastdeploy_ops
from benchmarks import (
    append_attention,
    attention,
    compression,
    experts,
    flash_backend,
    gemm,
    kv_cache,
    latent,
    model,
    parallel,
    quantization,
    routing,
    step,
    vision,
)
from benchmarks.sampling import filters, seeded
from benchmarks.speculative import gathers, proposers
from benchmarks.speculative import step as speculative_step
from benchmarks.support import timing
from benchmarks.support.case import Case
from benchmarks.support.inputs import BATCHES, VOCAB
from benchmarks.support.report import plot, table
from benchmarks.support.results import Run, run_parser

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
    flash_backend,
    latent,
    vision,
    parallel,
    compression,
    model,
    quantization,
    routing,
    experts,
    gemm,
)
GROUPS = {group.__name__: group for module in MODULES for group in module.GROUPS}


def measure(case: Case, bandwidth: float, upstream_ops: list[str]) -> dict[str, float]:
    fastdeploy_ops.set_upstream_version(case.version)
    timers: dict[str, Callable[[timing.Call], float]] = {"ours, eager": timing.eager}
    if timing.on_gpu() and case.capturable:
        timers["ours, graph"] = timing.replayed
    call = case.caller()
    times = {name: timer(call) - (timer(case.reset) if case.reset else 0) for name, timer in timers.items()}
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
    parser = run_parser("benchmarks", __doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="(default: all)")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=list(BATCHES), help="(default: %(default)s)"
    )
    parser.add_argument("--upstream", type=Path, help="a library that registers FastDeploy's own gathers")
    parser.add_argument("--peers", type=Path, help="figures from `python -m benchmarks.peers`")
    options = parser.parse_args()

    upstream_ops = (
        load_op_meta_info_and_register_op(str(options.upstream.resolve())) if options.upstream else []
    )
    peers = Run.load(options.peers).figures if options.peers else {}
    run, bandwidth = timing.start_run(options), timing.bandwidth()
    title = f"{run.device}, {run.software}, copies at {bandwidth / 1e3:,.0f} GB/s read plus written"
    print(title, flush=True)

    for group in options.groups:
        for batch in options.batches:
            for case in GROUPS[group](batch):
                for series, time in measure(case, bandwidth, upstream_ops).items():
                    run.add(case.name, series, batch, time)
        run.save(options.output)

    with_peers = {name: series | peers.get(name, {}) for name, series in run.figures.items()}
    print(table(with_peers, options.batches))
    plot(with_peers, title, options.output.with_suffix(".png"))
    print(f"Wrote {options.output}, and a plot beside it")


if __name__ == "__main__":
    main()
