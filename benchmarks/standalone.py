"""Time SmolLM2 on the CPU through a standalone FastDeploy and through our engine, in one run.

FastDeploy listens on every address, so run this where only loopback exists.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from signal import Signals

import numpy as np
import psutil

from benchmarks.engine import MODEL
from benchmarks.support.results import RESULTS, Run, cpu_name, run_parser
from benchmarks.support.timer import RUNS

# Prompts, and the tokens of each.
SIZES = (1, 32), (8, 32), (1, 1000), (32, 32)
NEW_TOKENS = 128
Prompts = list[list[int]]
# It returns how many tokens it has generated.
Generate = Callable[[Prompts], int]
Rate = Callable[[Prompts], float]


def engine() -> Generate:
    import paddle

    from fastdeploy_ops.engine import LLM

    paddle.set_device("cpu")
    llm = LLM(MODEL)

    def generate(prompts: Prompts) -> int:
        completions = llm.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, end_tokens=[])
        return sum(len(completion.tokens) for completion in completions)

    return generate


def fastdeploy(folder: str) -> Generate:
    from fastdeploy import LLM, SamplingParams

    llm = LLM(model=folder, max_model_len=2048, max_num_seqs=max(batch for batch, _ in SIZES))
    settings = SamplingParams(temperature=0, top_p=0, max_tokens=NEW_TOKENS, min_tokens=NEW_TOKENS)
    return lambda prompts: sum(len(done.outputs.token_ids) for done in llm.generate(prompts, settings))


def answer(generate: Generate, requests: Connection) -> None:
    """Answer each list of prompts with the tokens a second of the whole call."""
    while prompts := requests.recv():
        start = time.perf_counter()
        requests.send(generate(prompts) / (time.perf_counter() - start))


@contextmanager
def side(command: list[str], work: str, variables: dict[str, str]) -> Iterator[Rate]:
    """Start one side, which is suspended between its calls, since an idle FastDeploy still polls."""
    ours, theirs = Pipe()
    with theirs:
        handle = theirs.fileno()
        command = [*command, "--pipe", str(handle)]
        process = psutil.Popen(command, cwd=work, env=os.environ | variables, pass_fds=[handle])

    def signal_all(number: Signals) -> None:
        for member in [process, *process.children(recursive=True)]:
            member.send_signal(number)

    def rate(prompts: Prompts) -> float:
        signal_all(Signals.SIGCONT)
        ours.send(prompts)
        found: float = ours.recv()
        signal_all(Signals.SIGSTOP)
        return found

    try:
        rate([[100] * 32])
        yield rate
    finally:
        signal_all(Signals.SIGCONT)
        ours.send([])
        process.wait()


def measure(sides: dict[str, Rate], run: Run) -> None:
    """The sides take turns, because a shared machine's speed drifts. No prompt repeats as a prefix hit."""
    rng = np.random.default_rng(0)
    for batch, length in SIZES:
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(RUNS):
            prompts = rng.integers(100, 40_000, (batch, length)).tolist()
            for name, rate in sides.items():
                rates[name].append(rate(prompts))
        for name, found in rates.items():
            run.add("generated tokens a second", name, f"{batch} x {length}", statistics.median(found))


def main() -> None:
    parser = run_parser("benchmarks.standalone", __doc__)
    parser.add_argument("--checkout", type=Path, help="FastDeploy's source")
    parser.add_argument("--python", help="an interpreter with the extra `fastdeploy`")
    parser.add_argument("--side", help="time only `engine`, or FastDeploy on this model folder")
    parser.add_argument("--pipe", type=int, help="the descriptor from which that side reads its prompts")
    options = parser.parse_args()
    if options.side:
        generate = engine() if options.side == "engine" else fastdeploy(options.side)
        answer(generate, Connection(options.pipe))
        return
    if not options.checkout or not options.python:
        parser.error("expected --checkout and --python")

    import paddle

    run = Run.start(cpu_name(), f"Paddle {paddle.__version__}", options)
    paths = os.pathsep.join([str(RESULTS.parents[1]), str(options.checkout.absolute())])
    variables = {"PYTHONPATH": paths, "DO_NOT_TRACK": "1", "TRACES_ENABLE": "false"}
    script = "-m", "benchmarks.standalone", "--side"
    with tempfile.TemporaryDirectory() as work:
        folder = str(Path(work, "model"))
        subprocess.run([sys.executable, "-m", "fastdeploy_ops", "convert", MODEL, folder], check=True)
        served = [os.path.abspath(options.python), "-m", "fastdeploy_ops", "run", *script, folder]
        with (
            side([sys.executable, *script, "engine"], work, variables) as ours,
            side(served, work, variables) as theirs,
        ):
            measure({"our engine": ours, "FastDeploy, standalone": theirs}, run)
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
