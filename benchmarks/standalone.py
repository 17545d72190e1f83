"""Time SmolLM2 on the CPU through a standalone FastDeploy and through our engine, in one run.

FastDeploy listens on every address, so run this where only loopback exists.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.engine import MODEL
from benchmarks.support.results import RESULTS, Run, cpu_name, run_parser
from benchmarks.support.timer import RUNS

# Prompts, and the tokens of each.
SIZES = (1, 32), (8, 32), (1, 1000), (32, 32)
NEW_TOKENS = 128
# It returns how many tokens it has generated.
Generate = Callable[[list[list[int]]], int]


def engine() -> Generate:
    import paddle

    from fastdeploy_ops.engine import LLM

    paddle.set_device("cpu")
    llm = LLM(MODEL)

    def generate(prompts: list[list[int]]) -> int:
        completions = llm.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, end_tokens=[])
        return sum(len(completion.tokens) for completion in completions)

    return generate


def fastdeploy(folder: str) -> Generate:
    from fastdeploy import LLM, SamplingParams

    llm = LLM(model=folder, max_model_len=2048, max_num_seqs=max(batch for batch, _ in SIZES))
    settings = SamplingParams(temperature=0, top_p=0, max_tokens=NEW_TOKENS, min_tokens=NEW_TOKENS)
    return lambda prompts: sum(len(done.outputs.token_ids) for done in llm.generate(prompts, settings))


def rates(generate: Generate) -> dict[str, float]:
    """Returns the median tokens a second of whole calls. No prompt repeats, so none is a prefix hit."""
    rng = np.random.default_rng(0)

    def rate(size: tuple[int, int]) -> float:
        prompts = rng.integers(100, 40_000, size).tolist()
        start = time.perf_counter()
        return generate(prompts) / (time.perf_counter() - start)

    rate(SIZES[0])
    return {f"{size[0]} x {size[1]}": statistics.median(rate(size) for _ in range(RUNS)) for size in SIZES}


def measured_apart(work: str, *command: str, **variables: str) -> dict[str, float]:
    """Each side has its own process, and the cores to itself: an idle FastDeploy still polls."""
    output = Path(work, "rates.json")
    subprocess.run([*command, "--output", output], cwd=work, env=os.environ | variables, check=True)
    return dict(json.loads(output.read_text()))


def main() -> None:
    parser = run_parser("benchmarks.standalone", __doc__)
    parser.add_argument("--checkout", type=Path, help="FastDeploy's source")
    parser.add_argument("--python", help="an interpreter with the extra `fastdeploy`")
    parser.add_argument("--side", help="time only `engine`, or FastDeploy on this model folder")
    options = parser.parse_args()
    if options.side:
        generate = engine() if options.side == "engine" else fastdeploy(options.side)
        options.output.write_text(json.dumps(rates(generate)))
        return
    if not options.checkout or not options.python:
        parser.error("expected --checkout and --python")

    import paddle

    run = Run.start(cpu_name(), f"Paddle {paddle.__version__}", options)
    paths = os.pathsep.join([str(RESULTS.parents[1]), str(options.checkout.absolute())])
    variables = {"PYTHONPATH": paths, "DO_NOT_TRACK": "1", "TRACES_ENABLE": "false"}
    side = "-m", "benchmarks.standalone", "--side"
    with tempfile.TemporaryDirectory() as work:
        folder = str(Path(work, "model"))
        subprocess.run([sys.executable, "-m", "fastdeploy_ops", "convert", MODEL, folder], check=True)
        found = {"our engine": measured_apart(work, sys.executable, *side, "engine", **variables)}
        command = os.path.abspath(options.python), "-m", "fastdeploy_ops", "run", *side, folder
        found["FastDeploy, standalone"] = measured_apart(work, *command, **variables)
    for series, by_size in found.items():
        for size, rate in by_size.items():
            run.add("generated tokens a second", series, size, rate)
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
