"""Time a prefill and a decode on the CPU, in float32: python -m benchmarks.engine [--transformers]"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.support.results import Run, cpu_name, run_parser
from benchmarks.support.timer import RUNS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
# Calls `tick` after each step.
Generate = Callable[[list[list[int]], Callable[[], None]], None]


def ours() -> Generate:
    import paddle

    from fastdeploy_ops.engine import LLM

    paddle.set_device("cpu")
    llm = LLM(MODEL, prefix_caching=False)  # The runs repeat their prompts.

    def generate(prompts: list[list[int]], tick: Callable[[], None]) -> None:
        for delta in llm.generate(prompts, max_new_tokens=1 + NEW_TOKENS, end_tokens=[], stream=True):
            if delta.index == len(prompts) - 1:
                tick()

    return generate


def theirs() -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    # A bare loop, which is a little faster than `generate`.
    def generate(prompts: list[list[int]], tick: Callable[[], None]) -> None:
        tokens = torch.tensor(prompts)
        cache = None
        with torch.inference_mode():
            for _ in range(1 + NEW_TOKENS):
                output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
                tokens = output.logits.argmax(-1)
                cache = output.past_key_values
                tick()

    return generate


def rates(generate: Generate, batch: int, length: int) -> tuple[float, float]:
    prompts = np.random.default_rng(0).integers(100, 40_000, (batch, length)).tolist()
    times = [time.perf_counter()]
    generate(prompts, lambda: times.append(time.perf_counter()))
    return batch * length / (times[1] - times[0]), batch * NEW_TOKENS / (times[-1] - times[1])


def main() -> None:
    parser = run_parser("benchmarks.engine", __doc__)
    parser.add_argument("--transformers", action="store_true", help="time the rival, which needs no Paddle")
    options = parser.parse_args()
    generate, series = (theirs(), "Transformers") if options.transformers else (ours(), "ours")
    modules = ("transformers", "torch") if options.transformers else ("paddle",)
    software = ", ".join(f"{name.title()} {sys.modules[name].__version__}" for name in modules)
    run = Run.start(cpu_name(), software, options)
    for batch, length in ((1, 32), (1, 1000), (8, 128)):
        runs = [rates(generate, batch, length) for _ in range(1 + RUNS)][1:]
        for column, samples in zip(("prefill", "decode"), zip(*runs, strict=True), strict=True):
            run.add(f"tokens a second, {batch} x {length}", series, column, statistics.median(samples))
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
