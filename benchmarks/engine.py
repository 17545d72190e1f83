"""Time a prefill and a decode on the CPU: python -m benchmarks.engine [--transformers | --quantized]"""

import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.support.results import Run, cpu_name, run_parser
from benchmarks.support.timer import RUNS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZATIONS = "wint8", "wint4", "fp8"
NEW_TOKENS = 32
# Calls `tick` after each step.
Generate = Callable[[list[list[int]], Callable[[], None]], None]


def ours(model: str = MODEL, quantization: str | None = None) -> Generate:
    import paddle

    from fastdeploy_ops.engine import LLM

    paddle.set_device("cpu")
    llm = LLM(model, quantization=quantization, prefix_caching=False)  # The runs repeat their prompts.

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
    other = parser.add_mutually_exclusive_group().add_argument
    other("--transformers", action="store_true", help="time the rival, which needs no Paddle")
    other("--quantized", action="store_true", help=f"time {LARGER_MODEL} in each format of weights")
    options = parser.parse_args()
    sizes = [(1, 32), (1, 1000), (8, 128)]
    if options.quantized:
        sides = {
            f"ours, 360M, {name or '16 bits'}": ours(LARGER_MODEL, name) for name in (None, *QUANTIZATIONS)
        }
        sizes = [(1, 32), (8, 32)]
    else:
        sides = {"Transformers": theirs()} if options.transformers else {"ours": ours()}
    modules = ("transformers", "torch") if options.transformers else ("paddle",)
    software = ", ".join(f"{name.title()} {sys.modules[name].__version__}" for name in modules)
    run = Run.start(cpu_name(), software, options)
    for batch, length in sizes:
        # The sides take turns, so that a busy moment slows them all.
        turns = [[rates(side, batch, length) for side in sides.values()] for _ in range(1 + RUNS)][1:]
        for series, medians in zip(sides, np.median(turns, 0), strict=True):
            for column, rate in zip(("prefill", "decode"), medians, strict=True):
                run.add(f"tokens a second, {batch} x {length}", series, column, float(rate))
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
