"""The order of a worker's imports, and a host scheduler that feeds it."""

import importlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import paddle

from fastdeploy import flat

# Building the model's configuration runs the plugin hook. The runner and the samplers come after it.
models = importlib.import_module("fastdeploy.model_executor.models")
gpu_model_runner = importlib.import_module("fastdeploy.worker.gpu_model_runner")
input_batch = importlib.import_module("fastdeploy.worker.input_batch")


@dataclass
class Request:
    prompt: list
    settings: dict
    bad_tokens: list = field(default_factory=list)
    stop_sequence: list = field(default_factory=list)
    is_plain: bool = False
    output: list = field(default_factory=list)
    computed: int = 0


def _settings(**changes):
    off = {"penalty_score": 1, "frequency_score": 0, "presence_score": 0, "min_dec_len": 1, "infer_seed": 0}
    return off | {"max_think_lens": -1, "max_reply_lens": -1, "top_p": input_batch.GREEDY_TOP_P} | changes


def greedy_request(prompt, new_tokens):
    return Request(prompt, _settings(max_dec_len=new_tokens, min_dec_len=0))


def draw_requests(count):
    rng, requests = np.random.default_rng(3), []
    for number in range(count):
        prompt = rng.integers(3, 9, rng.integers(2, 15)).tolist()
        settings = _settings(max_dec_len=int(rng.integers(6, 16)), infer_seed=int(rng.integers(2**62)))
        request = Request(prompt, settings, is_plain=number % 3 == 0)
        if not request.is_plain:
            settings |= {
                "penalty_score": 1.3,
                "frequency_score": 0.2,
                "presence_score": -0.1,
                "min_dec_len": 4,
            }
            request.bad_tokens = rng.integers(3, 9, rng.integers(3)).tolist()
            request.stop_sequence = rng.integers(3, 9, 2).tolist()
        if number % 6 == 1:
            settings |= {"max_think_lens": 2, "max_reply_lens": 3}
        requests.append(request)
    return requests


class Engine:
    """Requests arrive over time, and never fill the slots. Blocks come late at times, which parks a slot."""

    def __init__(self, method, requests, **runner_options):
        """`requests` is a list, or how many to draw."""
        self.runner = gpu_model_runner.GPUModelRunner(method, **runner_options)
        self.runner.warm_up(
            Request([5] * 3, _settings(min_dec_len=2, max_dec_len=2 + 2 * self.runner.guesses))
        )
        self.requests, self.running = draw_requests(requests) if isinstance(requests, int) else requests, {}
        self.waiting, self.events, self.states = list(self.requests), Counter(), []

    def _schedule(self, step):
        runner, running = self.runner, self.running
        decoding = [slot for slot, request in running.items() if request.output and request.computed < 0]
        if step % 7 == 5 and decoding:
            runner.preempt(decoding[0])
            running[decoding[0]].computed = 0
            self.waiting.insert(0, running.pop(decoding[0]))
            self.events["preemptions"] += 1
        elif self.waiting and len(running) < runner.slots - 2:
            running[min(set(range(runner.slots)) - set(running))] = self.waiting.pop(0)
        for slot, request in running.items():
            size = len(request.prompt) + len(request.output)
            if request.computed >= 0 or step % 8 == 0:
                runner.give_blocks(slot, (size + 2 * runner.guesses + 2) // runner.block + 1)
            if request.computed >= 0:
                end = min(request.computed + runner.chunk, size)
                runner.prefill(slot, request, request.computed, end)
                request.computed = end if end < size else -1
                self.events["chunks"] += end < size
        runner.use_slots(max(running, default=0) + 1)

    def serve(self):
        for step in range(500):
            if not self.waiting and not self.running:
                return self
            self._schedule(step)
            for slot, tokens in enumerate(self.runner.execute_model()):
                if tokens and slot in self.running:
                    self.running[slot].output += tokens
                    self.events["accepted guesses"] += len(tokens) - 1
                    if tokens[-1] == models.END:
                        del self.running[slot]
            self.events["parks"] += flat(self.runner.tensors["is_block_step"]).sum()
            drafts = self.runner.proposer.state if self.runner.proposer else {}
            tensors = self.runner.tensors | {f"draft {name}": own for name, own in drafts.items()}
            self.states.append({name: own.numpy() for name, own in tensors.items() if paddle.is_tensor(own)})
        raise AssertionError("The requests did not finish.")
