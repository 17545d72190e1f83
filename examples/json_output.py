"""Make a model answer in JSON that fits a schema, with llguidance: python examples/json_output.py"""

import json
import operator
from itertools import takewhile

import numpy as np
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from fastdeploy_ops.engine import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Australia", "Europe"]},
    },
    "required": ["city", "continent"],
    "additionalProperties": False,
}


class GrammarMask:
    """A `token_mask` for one request. The matcher steps back over guesses that were turned down."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(tokenizer, grammar)
        self._consumed: list[int] = []

    def __call__(self, output: list[int]) -> NDArray[np.int32]:
        common = sum(takewhile(bool, map(operator.eq, self._consumed, output)))
        self._matcher.rollback(len(self._consumed) - common)
        if not self._matcher.consume_tokens(output[common:]):
            raise RuntimeError(self._matcher.get_error())
        self._consumed = output
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)


def main() -> None:
    llm = LLM(MODEL)
    tokenizer = LLTokenizer(hf_hub_download(MODEL, "tokenizer.json"), eos_token=llm.encode("<|im_end|>")[0])
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, defaults={"whitespace_pattern": " ?"})
    for country in ("France", "Japan"):
        question = f"Which city is the capital of {country}, and on which continent is it? Answer in JSON."
        chat = [{"role": "user", "content": question}]
        llm.add_request(chat, token_mask=GrammarMask(tokenizer, grammar), guesses=3)
    while llm.has_unfinished_requests():
        for delta in llm.step():
            if delta.completion:
                print(delta.index, json.loads(delta.completion.text))


if __name__ == "__main__":
    main()
