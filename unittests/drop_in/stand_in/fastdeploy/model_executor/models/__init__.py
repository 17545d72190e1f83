"""Two toy models, a real one, and the plugin hook that runs once they are imported."""

import os
from importlib.metadata import entry_points

import numpy as np

from fastdeploy import RELEASE, flat, tensor
from fastdeploy.model_executor.models.llama import Llama as Llama

VOCAB, STATES, HIDDEN, END = 40, 53, 8, 2
LOGITS = np.random.default_rng(7).standard_normal((STATES, VOCAB)).astype(np.float32)
LOGITS[:, 3:9] += 1.5  # A few tokens recur, so that penalties and n-grams matter.


def state_of(token, previous):
    return (3 * token + previous) % STATES


def _hidden(tokens, previous):
    rows = np.zeros((len(tokens), HIDDEN), np.float16)
    rows[:, 0], rows[:, 1] = tokens, previous
    return tensor(rows)


class Model:
    """A token's state depends on the one before it, which comes from the cache."""

    def __init__(self, slots, length):
        self.cache = np.zeros((slots, length + 1), np.int64)

    def forward(self, state):
        tokens, slots = flat(state["ids_remove_padding"]), flat(state["batch_id_per_token"])
        positions = (
            flat(state["seq_lens_decoder"])[slots]
            + np.arange(len(slots))
            - flat(state["cu_seqlens_q"])[slots]
        )
        real = slots >= 0
        self.cache[slots[real], positions[real] + 1] = tokens[real]
        return _hidden(tokens, self.cache[slots, positions * real])

    @staticmethod
    def compute_logits(hidden):
        rows = hidden.numpy().astype(np.int64)
        return tensor(LOGITS[state_of(rows[:, 0], rows[:, 1])])


class DraftModel:
    """It takes the token before from the hidden states that it is given, and is wrong in some states."""

    @staticmethod
    def forward(state):
        tokens = flat(state["ids_remove_padding"])
        return _hidden(tokens, state["target_hidden_states"].numpy()[: len(tokens), 0])

    @staticmethod
    def compute_logits(hidden):
        rows = hidden.numpy().astype(np.int64)
        states = state_of(rows[:, 0], rows[:, 1])
        return tensor(LOGITS[np.where(states % 5 == 0, 1, states)])


_listed = os.environ.get("FD_PLUGINS")
for _plugin in entry_points(group="fastdeploy.model_register_plugins"):
    if RELEASE == "2.3" if _listed is None else _plugin.name in _listed.split(","):
        _plugin.load()()
