import inspect

import numpy as np

from fastdeploy import RELEASE, assign, tensor
from fastdeploy.model_executor.ops.gpu import ngram_match
from fastdeploy.model_executor.pre_and_post_process import pick


class NgramProposer:
    def __init__(self, target, slots, length, guesses):
        self.target, self.guesses, self.state = target, guesses, {}
        self.prompts, self.sizes = np.zeros((slots, length), np.int64), np.zeros((slots, 1), np.int64)

    def insert(self, slot, text, start, end, step):
        self.prompts[slot, : len(text)], self.sizes[slot] = text, len(text)

    def preempt(self, slot):
        pass

    def run(self, hidden):
        rest = pick(self.target, "step actual_draft_token_num draft_tokens this enc dec max_dec_len")
        prompts = [tensor(own, on_host=RELEASE != "2.6") for own in (self.prompts, self.sizes)]
        if RELEASE == "2.6":
            prompts *= "input_ids" in inspect.signature(ngram_match).parameters  # Nightly builds drop them.
            ngram_match(*prompts, *pick(self.target, "token_ids_all prompt_lens"), *rest, 3, self.guesses)
            return
        on_host = [tensor(own.numpy(), on_host=True) for own in (self.target["pre_ids"], *rest)]
        ngram_match(*prompts, *on_host, 3, self.guesses)
        assign(rest[2], on_host[3].numpy())
        assign(rest[3], on_host[4].numpy())
