"""Time the engine with a draft on a GPU, with random weights: python -m benchmarks.drafts"""

import dataclasses
import functools
import tempfile
from pathlib import Path

from benchmarks.serving import add_limit, decode_times, random_prompt
from benchmarks.support import timing
from benchmarks.support.random_models import random_llm
from benchmarks.support.results import Run, run_parser
from benchmarks.support.shapes import CONTEXT, MODELS, SHAPES
from benchmarks.support.timer import microseconds
from fastdeploy_ops.engine import LLM

GUESSES, PROMPT, OUTPUT = 3, 256, 256
# Unrelated models never agree on the likeliest token. When they sample, the noise that they share decides
# more, the hotter it is.
TEMPERATURES = {"never right": 0.0, "often right": 4.0}


def measure_step(run: Run, case: str, llm: LLM, draft_bytes: int) -> None:
    for series, guesses in {"ours, no guesses": 0, f"ours, {GUESSES} guesses": GUESSES}.items():
        decode_times(llm, 1, guesses=guesses)
        run.add(case, series, 1, decode_times(llm, 1, guesses=guesses)[0])
    add_limit(run, case, "the draft's limit", 1, GUESSES * draft_bytes)


def generate_time(llm: LLM, batch: int, temperature: float, guesses: int | None) -> float:
    prompts = [random_prompt(PROMPT) for _ in range(batch)]
    generate = functools.partial(llm.generate, end_tokens=[], progress=False, max_new_tokens=OUTPUT)
    return microseconds(lambda: generate(prompts, temperature=temperature, guesses=guesses))


def measure(run: Run, case: str, llm: LLM, batches: list[int]) -> None:
    """Each figure is of one call, with all that the engine spends on finding the number of guesses."""
    for batch in batches:
        generate_time(llm, batch, 0, 0)  # The cache grows to its size.
        for label, temperature in TEMPERATURES.items():
            plain, before = generate_time(llm, batch, temperature, 0), llm.stats()
            # What the pacer has learnt of other traffic would help or hinder it.
            llm._core.pipeline.scheduler.pacer = llm._core.parts.scheduler().pacer
            run.add(
                case, f"ours, speed-up, {label}", batch, plain / generate_time(llm, batch, temperature, None)
            )
            after = llm.stats()
            guessed = max(after.guessed_tokens - before.guessed_tokens, 1)
            run.add(
                case,
                f"ours, acceptance, {label}",
                batch,
                (after.accepted_tokens - before.accepted_tokens) / guessed,
            )


def main() -> None:
    parser = run_parser("benchmarks.drafts", __doc__)
    parser.add_argument("--model", choices=MODELS, default="8B", help="(default: %(default)s)")
    parser.add_argument("--draft", choices=("1B", "mtp"), default="1B", help="(default: %(default)s)")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64], help="(default: %(default)s)")
    options = parser.parse_args()

    run, case = timing.start_run(options), f"drafts, {options.model} with {options.draft}"
    shape, quantization = MODELS[options.model]
    is_mtp = options.draft == "mtp"
    draft = dataclasses.replace(shape, layers=1) if is_mtp else SHAPES[options.draft]
    with tempfile.TemporaryDirectory() as folder:
        llm = random_llm(
            shape,
            Path(folder),
            quantization=quantization,
            draft="mtp" if is_mtp else draft,
            max_batch=max(options.batches),
        )
        measure_step(run, case, llm, draft.bytes_read(CONTEXT, quantization=quantization))
        measure(run, case, llm, options.batches)
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
