"""Time PyTorch and FlashInfer on the same rows, for `python -m benchmarks --peers FILE`.

This needs no Paddle, so it can run in an environment of its own:
python -m benchmarks.peers FILE [sampling] [attention] [prefill] [compression]
"""

import itertools
import json
import statistics
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.peers import Call
from benchmarks.support.inputs import BATCHES

GROUPS = ("sampling", "attention", "prefill", "compression")


def replayed(call: Call, calls: int = 20, replays: int = 10) -> float:
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    # One long call is enough to hide the launch, and many would take seconds.
    if time.perf_counter() - began > 0.002:
        calls = replays = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = []
    for _ in range(7):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) * 1e3 / calls / replays)
    return statistics.median(times)


def main(output: Path, groups: list[str]) -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    figures: dict[str, dict[str, dict[int, float]]] = {}
    for group, batch in itertools.product(groups, BATCHES):
        for case, peer, call in import_module(f"benchmarks.peers.{group}").cases(batch):
            figures.setdefault(case, {}).setdefault(peer, {})[batch] = replayed(call)
    for case, peers in figures.items():
        for peer, times in peers.items():
            print(f"{case + ': ' + peer:80}", *(f"{time:8.1f}" for time in times.values()))
    output.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not {*sys.argv[2:]} <= {*GROUPS}:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or list(GROUPS))
