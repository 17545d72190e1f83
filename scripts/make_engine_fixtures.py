"""Record Hugging Face Transformers' outputs, which the engine's tests compare with.

It needs torch, transformers and ml-dtypes, and no Paddle: python -m scripts.make_engine_fixtures
"""

import importlib
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = Path(__file__).resolve().parents[1] / "unittests/fixtures"
NEW_TOKENS = 24


def ledger(seed: int, lines: int) -> str:
    pick = random.Random(seed).choice
    jobs = ("baker", "pilot", "farmer", "tailor", "miner")
    deeds = ("sold", "found", "painted", "lost", "mended")
    things = ("lamps", "boats", "apples", "keys", "ladders", "clocks")
    return " ".join(
        f"On day {day} the {pick(jobs)} {pick(deeds)} {pick(range(2, 10))} {pick(things)}."
        for day in range(1, lines + 1)
    )


def load(model: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def greedy(model: Any, tokenizer: Any, prompt: list[int]) -> dict[str, Any]:
    """`margins` has each token's lead over the runner-up, which shows any near-tie."""
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    best = torch.cat(output.logits).topk(2).values
    return {
        "prompt_tokens": len(prompt),
        "tokens": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "margins": [round(margin, 4) for margin in (best[:, 0] - best[:, 1]).tolist()],
    }


def real_model() -> dict[str, Any]:
    model = load(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def user(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    def encode(prompt: Any, ending: str = "") -> list[int]:
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        return list(tokenizer(prompt + ending, add_special_tokens=False).input_ids)

    prompts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        user("Say hello in French, Japanese (日本語) and with an emoji."),
        [{"role": "system", "content": "Answer in one word."}, *user("What colour is the sky?")],
        ledger(0, 84),
        user(f"{ledger(1, 80)}\nWhat did the pilot do?"),
    ]
    context = f"{ledger(2, 8)} The door code is 4417. {ledger(3, 8)}\n"
    prefix = "The answer is"
    questions = ["What is the door code?", "Who sold something?"]
    return {
        "model": MODEL,
        "transformers": transformers.__version__,
        "new_tokens": NEW_TOKENS,
        "generate": [{"prompt": prompt, **greedy(model, tokenizer, encode(prompt))} for prompt in prompts],
        "answer": {
            "arguments": {"context": context, "questions": questions, "answer_prefix": prefix},
            "answers": [
                greedy(model, tokenizer, encode(user(context + q), prefix))["text"] for q in questions
            ],
        },
    }


def tiny_logits() -> dict[str, Any]:
    tiny = importlib.import_module("unittests.support.tiny_models")
    logits = {}
    for name in tiny.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder), name))
            logits[name] = model(torch.tensor([tiny.TOKENS])).logits[0, tiny.KEPT_ROWS].numpy()
    return logits


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    np.savez_compressed(FIXTURES / "transformers_tiny.npz", **tiny_logits())
    (FIXTURES / "transformers_smollm2.json").write_text(json.dumps(real_model(), indent=1) + "\n")
