"""Time FastDeploy's whole step with and without the swap, by replaying its recorded calls at full size."""

import importlib
import statistics
from types import ModuleType

import numpy as np

from benchmarks.steps import recording
from benchmarks.steps.kernels import Kernels
from benchmarks.steps.replay import Replay
from benchmarks.steps.weights import Weights
from benchmarks.support import timing
from benchmarks.support.results import Run, run_parser
from benchmarks.support.timer import microseconds
from benchmarks.support.timing import TIMER
from fastdeploy_ops._upstream.calls import floats

_REPLAYS, _HOST_RUNS = 10, 200


def step_time(replay: Replay, kind: str) -> float:
    """FastDeploy runs a prefill outside its graphs."""
    if kind == recording.PREFILL or not timing.on_gpu():
        return TIMER.median(replay, 1)
    with TIMER.capture(replay) as graph:
        replay.forget()
        return TIMER.median(graph, _REPLAYS)


def host_time(replay: Replay) -> float:
    """The device is idle before each layer, so that no call waits for room in its queue."""
    times = []
    for _ in range(_HOST_RUNS):
        TIMER.wait()
        times.append(sum(map(microseconds, replay.last_layer)))
    return statistics.median(times)


def logits_distance(replays: list[Replay]) -> float:
    """Return how far apart the two sides' logits are, over their length."""
    theirs, ours = (floats(replay.logits.numpy()) for replay in replays if replay.logits is not None)
    return float(np.linalg.norm(theirs - ours) / np.linalg.norm(theirs))


def experts_read(replay: Replay) -> int:
    """Return how many experts have tokens in the last layer of FastDeploy's side, or 0 if it has none."""
    for call in replay.last_layer:
        if call.func.__name__.startswith("moe_expert_ffn"):
            return int(np.count_nonzero(np.diff(call.args[1].numpy(), prepend=0)))
    return 0


def replays_of(steps: dict[str, recording.Step], theirs: ModuleType | None, weights: Weights) -> list[Replay]:
    """Each has run once, in which FastDeploy's experts tune themselves."""
    replays = [
        Replay(steps[recording.FASTDEPLOY], Kernels(theirs), weights),
        Replay(steps[recording.OURS], Kernels(None), weights),
    ]
    for replay in replays:
        replay()
    return replays


def measure(run: Run, model: str, theirs: ModuleType | None) -> None:
    weights, names = Weights(), ("FastDeploy" if theirs else "op for op", "ours")
    for kind, steps in recording.load(model).items():
        replays = replays_of(steps, theirs, weights)
        run.add(f"a whole step, {model}", "distance of the logits, %", kind, 100 * logits_distance(replays))
        if experts := experts_read(replays[0]):
            run.add(f"a whole step, {model}", "experts of the last layer", kind, experts)
        for name, side, replay in zip(names, recording.SIDES, replays, strict=True):
            if kind == "1":
                run.add(f"a layer's host time, {model}", name, "calls", host_time(replay))
                run.add(f"a layer's host time, {model}", name, "Python", steps[side].python_time)
            run.add(f"a whole step, {model}", name, kind, step_time(replay, kind))


def main() -> None:
    parser = run_parser("benchmarks.steps", __doc__)
    parser.add_argument("--models", nargs="+", choices=recording.models(), default=recording.models())
    parser.add_argument(
        "--fastdeploy", metavar="MODULE", help="has FastDeploy 2.6's compiled ops (default: ours stand in)"
    )
    options = parser.parse_args()
    run = timing.start_run(options)
    for model in options.models:
        measure(run, model, options.fastdeploy and importlib.import_module(options.fastdeploy))
        run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
