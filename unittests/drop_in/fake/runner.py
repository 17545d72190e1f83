"""This stands for FastDeploy's runner and its model, as far as a press's worker sees them."""

from types import SimpleNamespace

import numpy as np

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.pressing import cuts
from fastdeploy_ops._drop_in.pressing.worker import Worker
from fastdeploy_ops._drop_in.report import Tally
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import uploaded, write_row
from unittests.drop_in.fake.batch import InputBatch
from unittests.support.latent import unread_arguments


class State(InputBatch):
    def get_index_by_batch_id(self, number):
        return number


class Task(SimpleNamespace):
    def get(self, name):
        return getattr(self, name, None)


class Request:
    """It makes its tasks as the scheduler would."""

    def __init__(self, slot, tokens, blocks, press=None, opening=0):
        self.fields = Task(idx=slot, prompt_token_ids=list(range(tokens)), block_tables=list(blocks))
        if press:
            cuts.plan_cut(self.fields, press, 0, opening)
        self.cut = cuts.cut_of(self.fields)

    def task(self, kind, start=0, end=0):
        chunk = {"prefill_start_index": start, "prefill_end_index": end}
        return Task(**vars(self.fields), **chunk, task_type=SimpleNamespace(name=kind))


class Runner:
    """Each of `caches` has a layer's arguments of `append_attention`. Those after `layers` are a draft's.

    `run_layer(index, hidden, attend)` returns the next hidden states, and gives `attend` the layer's `qkv`.
    """

    def __init__(self, caches, layers, rope, heads, dtype, table_shape, width, run_layer):
        self._caches, self._run_layer, self._place = caches, run_layer, rope.place
        _, kv_heads, block_size, _ = caches[0]["key_cache"].shape
        attention = SimpleNamespace(num_heads=heads, kv_num_heads=kv_heads, head_dim=2 * rope.shape[-1])
        vars(attention).update(use_neox_rotary_style=True, use_qk_norm=False)
        self.layers = [self._layer(index, attention) for index in range(layers)]
        self.model = SimpleNamespace(sublayers=lambda: self.layers)
        self.model_config = SimpleNamespace(num_hidden_layers=layers, dtype=dtype, hidden_size=width)
        self.cache_config = SimpleNamespace(block_size=block_size)
        self.speculative_config = SimpleNamespace(method="mtp" if caches[layers:] else None)
        pools = [cache[name] for cache in caches[:layers] for name in ("key_cache", "value_cache")]
        tables = [self._ints(np.full(table_shape, -1)) for _ in range(2)]
        self.share_inputs = State({"block_tables": tables[0], "rope_emb": rope, "caches": pools})
        self.proposer = SimpleNamespace(model_inputs=State({"block_tables": tables[1]}))
        self._unread = {
            name: self._ints(value) if isinstance(value, np.ndarray) else value
            for name, value in unread_arguments(internal.layer_attention).items()
        }
        self.worker, self.tally = None, Tally("press", counts={"scorer_failures": 0})

    def press_with(self, press):
        self.worker = Worker(self, press, self.tally)

    def insert_tasks_v1(self, req_dicts):
        slots, columns = self.share_inputs["block_tables"].shape
        first, counts = np.zeros((2, slots), int)
        for task in req_dicts:
            first[task.idx] = task.prefill_start_index
            counts[task.idx] = task.prefill_end_index - task.prefill_start_index
            row = np.int32([*task.block_tables, *[-1] * columns][:columns])
            for state in (self.share_inputs, self.proposer.model_inputs):
                write_row(state["block_tables"], task.idx, row)
        lengths = {"seq_lens_encoder": counts, "seq_lens_decoder": first, "seq_lens_this_time": counts}
        rows = {"batch_id_per_token": np.arange(slots).repeat(counts), "cu_seqlens_q": [0, *counts.cumsum()]}
        self._batch = {name: self._ints(values) for name, values in (lengths | rows).items()}

    def execute_model(self, hidden):
        for layer in self.layers:
            hidden = layer.forward(None, hidden, None)
        for index in range(len(self.layers), len(self._caches)):
            self._forward(index, hidden, self.proposer.model_inputs)
        return hidden

    def _layer(self, index, attention):
        return SimpleNamespace(
            self_attn=SimpleNamespace(attn=attention),
            input_layernorm=lambda x, **_: (x, None),
            forward=lambda _, hidden, residual: self._forward(index, hidden, self.share_inputs),
        )

    def _forward(self, index, hidden, state):
        def attend(qkv, attends=True):
            given = self._caches[index] | self._batch | {"qkv": qkv, "block_tables": state["block_tables"]}
            given |= {
                "rotary_embs": self.share_inputs["rope_emb"],
                "use_neox_rotary_style": True,
                "causal": True,
            }
            call = {name: given.get(name, unread) for name, unread in self._unread.items()}
            result = entry_points().layer_attention(*call.values()) if attends else None
            if self.worker and self.worker.chunks:
                self.worker.after_attention(call)
            return result

        return self._run_layer(index, hidden, attend)

    def _ints(self, values):
        return uploaded(np.asarray(values, np.int32), self._place)
