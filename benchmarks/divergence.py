"""Measure how far each quantisation moves a model's predictions: python -m benchmarks.divergence"""

import numpy as np
import paddle
from numpy.typing import NDArray

from benchmarks.engine import LARGER_MODEL, QUANTIZATIONS
from benchmarks.support.results import Run, cpu_name, run_parser
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.engine._logits import kl_divergence

NEW_TOKENS = 128
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "How do I bake bread?",
    "A train travels 180 km in 2.5 hours. What is its speed? Show your steps.",
    "What caused the French Revolution?",
    "Write an email that asks my landlord to repair the heating.",
    "Compare TCP with UDP.",
    "Plan three days in Kyoto.",
    "Explain how vaccines work to a child.",
    "Write a SQL query for each customer's largest order, and explain it.",
    "What is inflation, and how do central banks fight it?",
    "Write a poem about autumn.",
    "How can I sleep better?",
    "Summarise the plot of Hamlet.",
    "Prove that the square root of 2 is irrational.",
)


def logits_of(llm: LLM, replies: list[list[int]]) -> NDArray[np.float32]:
    """Return the logits that each of the replies' tokens would be drawn from."""
    return np.concatenate(
        [
            llm.logits([{"role": "user", "content": question}], continuation=reply[:-1])[-len(reply) :]
            for question, reply in zip(QUESTIONS, replies, strict=True)
        ]
    )


def main() -> None:
    parser = run_parser("benchmarks.divergence", __doc__)
    parser.add_argument("--model", default=LARGER_MODEL, help="a name or a folder (default: %(default)s)")
    options = parser.parse_args()
    device = cpu_name() if paddle.get_device() == "cpu" else paddle.device.cuda.get_device_name()
    run = Run.start(device, f"Paddle {paddle.__version__}", options)
    llm = LLM(options.model, max_cache_tokens=8192)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    replies = [reply.tokens for reply in llm.generate(chats, max_new_tokens=NEW_TOKENS)]
    plain, case = logits_of(llm, replies), f"divergence, {str(llm.info.name).split('/')[-1]}"
    for name in QUANTIZATIONS:
        logits = logits_of(LLM(options.model, quantization=name, max_cache_tokens=8192), replies)
        run.add(case, f"ours, {name}", "millinats", 1000 * kl_divergence(plain, logits))
        run.add(
            case, f"ours, {name}", "same token, %", 100 * float(np.mean(plain.argmax(1) == logits.argmax(1)))
        )
        run.add(case, f"ours, {name}", "tokens", len(plain))
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
