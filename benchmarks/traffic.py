"""Time `LLM.generate` on mixed traffic on a GPU, with random weights: python -m benchmarks.traffic"""

import random
import tempfile
from pathlib import Path

from benchmarks.support import timing
from benchmarks.support.random_models import random_llm
from benchmarks.support.results import Run, run_parser
from benchmarks.support.shapes import MODELS
from benchmarks.support.timer import microseconds
from fastdeploy_ops.engine import LLM, Sampling
from fastdeploy_ops.engine._llm import CacheKind

REQUESTS, STEP_TOKENS = 256, 8192
CACHES: dict[str, CacheKind] = {"plain": "dynamic", "4-bit": "quantized"}


def workload(seed: int) -> tuple[list[list[int]], list[int]]:
    """Return prompts, and the tokens to generate for each. Seed 0 gives those of nano-vllm's benchmark."""
    draw = random.Random(seed).randint
    prompts = [[draw(0, 10_000) for _ in range(draw(100, 1024))] for _ in range(REQUESTS)]
    return prompts, [draw(100, 1024) for _ in range(REQUESTS)]


def tokens_a_second(llm: LLM, cache: CacheKind, prompts: list[list[int]], lengths: list[int]) -> float:
    samplings = [Sampling(temperature=0.6, max_new_tokens=length) for length in lengths]
    time = microseconds(lambda: llm.generate(prompts, samplings, end_tokens=[], cache=cache, progress=False))
    return 1e6 * sum(lengths) / time


def measure(run: Run, name: str, llm: LLM, cache: str) -> None:
    # Short requests that end one by one make the graphs, as vLLM does when it starts.
    prompts, _ = workload(1)
    tokens_a_second(
        llm, CACHES[cache], [prompt[:100] for prompt in prompts], [3 + i // 2 for i in range(REQUESTS)]
    )
    run.add(
        f"mixed traffic, {name}", f"ours, {cache} cache", 1, tokens_a_second(llm, CACHES[cache], *workload(0))
    )


def main() -> None:
    parser = run_parser("benchmarks.traffic", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["8B"], help="(default: %(default)s)")
    parser.add_argument("--cache", choices=CACHES, default="plain", help="(default: %(default)s)")
    options = parser.parse_args()

    run = timing.start_run(options)
    for name in options.models:
        shape, quantization = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            llm = random_llm(
                shape,
                Path(folder),
                quantization=quantization,
                max_batch=REQUESTS,
                max_batched_tokens=STEP_TOKENS,
            )
            measure(run, name, llm, options.cache)
            del llm
        run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
