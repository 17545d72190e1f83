"""This module calls `append_attention` through the fake FastDeploy."""

import numpy as np

from fastdeploy_ops._upstream.records import RECORDS
from unittests.attention.served_inputs import (
    norm_weights,
    random_ranges,
    rotary_options,
    served_batch,
)
from unittests.drop_in.fake_case import FakeCase
from unittests.support import served
from unittests.support.places import BFLOAT16, on_host, to_numpy

OP = "append_attention"


def parameters_of(op):
    return RECORDS[op].form(RECORDS[op].labels["2.5"]).parameters


def reading(**changes):
    """Return a FastDeploy that reads these arguments otherwise. Each change gets the call."""

    def wrap(op, *arguments):
        call = dict(zip(parameters_of(OP), arguments, strict=True))
        return op(*(call | {name: change(call) for name, change in changes.items()}).values())

    return wrap


class AttentionCase(FakeCase):
    def batch(self, **options):
        arguments = served_batch(self.rng, [20, 1, 1], [0, 130, 64], **{"heads": 1} | options)
        return arguments | {"set_max_lengths": on_host([20], np.int32)}

    def call(self, arguments, op=OP):
        function, tensors = getattr(self.gpu, op), self.tensors(arguments)
        return function(*(tensors[name] for name in self.form(op).parameters)), tensors

    def is_served_by_ours(self, arguments, op=OP):
        """FastDeploy's op overwrites `qkv`."""
        return to_numpy(self.call(arguments, op)[1]["qkv"]).any()

    def start_with(self, wrap, mode="swap", **settings):
        self.install("2.5", mode, **settings)
        self.change(OP, wrap)
        self.run_hook()

    def start_counting(self, **settings):
        calls = []
        self.start_with(lambda op, *arguments: calls.append(arguments) or op(*arguments), **settings)
        return calls

    def configurations(self):
        plain = self.batch()
        batches = [self.batch(kind=kind) for kind in served.QUANTIZED]
        batches += [self.batch(kind="cache_int8", per_channel=True, dtype=np.dtype("float16"))]
        batches += [self.batch(size=64, group=7, heads=2, sliding_window=4096, sinks=np.ones(14, BFLOAT16))]
        batches += [plain | rotary_options(plain, style) for style in ("neox", "partial", "neox per slot")]
        ranges = {"mask_offset": random_ranges(self.rng, plain)}
        drafts = {"speculate_decoder": True, "speculate_max_draft_token_num": 4}
        batches += [
            plain | ranges | {"causal": False},
            plain | ranges | {"sliding_window": 99, "sink_size": 9},
        ]
        batches += [
            plain | norm_weights(self.rng, 128),
            plain | drafts | {"attn_mask": np.ones((3, 4, 4), bool)},
        ]
        return batches
