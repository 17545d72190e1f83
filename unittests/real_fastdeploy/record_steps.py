"""Record the steps that benchmarks.steps replays, from the FastDeploy 2.6 that FASTDEPLOY_SOURCE names."""

import argparse
import json
import sys
from dataclasses import dataclass

import numpy as np

from benchmarks.steps import recording
from benchmarks.support.shapes import CONTEXT
from unittests.real_fastdeploy import models
from unittests.real_fastdeploy.checkouts import checkouts
from unittests.real_fastdeploy.sandbox import last_words, new_folder
from unittests.real_fastdeploy.servers import Run

PREFILL_TOKENS = 4096
_SPARE_STEPS = 4
_SAMPLING = {"temperature": 0.8, "top_p": 0.95}
_OPTIONS = {
    "load_choices": "dummy",
    "max_model_len": 8192,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 8192,
    "num_gpu_blocks_override": 2600,
    "enable_prefix_caching": False,
}


@dataclass(frozen=True)
class Served:
    model: models.Model
    layers: int
    quantization: str | None
    kinds: tuple[str, ...]
    sizes: dict


def _sizes(width, inner, heads, kv_heads, vocab, **others):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
    return dict(zip(names, (width, inner, heads, kv_heads, vocab), strict=True)) | others


_BATCHES = "1", "32", "128"
SERVED = {
    "ERNIE-4.5-21B-A3B, wint4": Served(
        models.PREDICTABLE_ERNIE,
        28,
        "wint4",
        (*_BATCHES, recording.PREFILL),
        _sizes(2560, 12288, 20, 4, 103_424, moe_num_experts=64, moe_k=6, moe_intermediate_size=1536)
        | {"moe_num_shared_experts": 2},
    ),
    "Qwen3-30B-A3B, wint4": Served(
        models.MOE,
        48,
        "wint4",
        (*_BATCHES, recording.PREFILL),
        _sizes(2048, 6144, 32, 4, 151_936, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
        | {"mlp_only_layers": []},
    ),
    # FastDeploy has no Llama. Its dense ERNIE has the same layers.
    "8B, wint8": Served(models.DENSE_ERNIE, 32, "wint8", _BATCHES, _sizes(4096, 14_336, 32, 8, 128_256)),
    "Qwen3-0.6B, bf16": Served(models.DENSE, 28, None, _BATCHES[:2], _sizes(1024, 3072, 16, 8, 151_936)),
}


def _requests(kind):
    # The prompts overlap, so that the recording stays small.
    text = np.random.default_rng(0).integers(1000, 100_000, PREFILL_TOKENS).tolist()
    if kind == recording.PREFILL:
        return [{"prompt": text, "max_tokens": 2, "seed": 0} | _SAMPLING]
    # One request starts in each step, so these have equally long contexts once all have.
    batch = int(kind)
    lengths = [CONTEXT - _SPARE_STEPS - batch + slot for slot in range(batch)]
    settings = dict.fromkeys(("min_tokens", "max_tokens"), batch + 8 * _SPARE_STEPS) | _SAMPLING
    return [{"prompt": text[slot:][:length], "seed": slot} | settings for slot, length in enumerate(lengths)]


def record(served, side):
    folder = new_folder("steps")
    sizes = served.sizes | {"head_dim": 128, "max_position_embeddings": 8192, "num_hidden_layers": 2}
    served.model.write_without_weights(folder / "model", sizes)
    options = _OPTIONS | {"model": str(folder / "model"), "quantization": served.quantization}
    plan = {"over_http": False, "options": options, "batch_seconds": 600}
    plan["scenarios"] = {kind: [_requests(kind)] for kind in served.kinds}
    variables = {"DTYPE": "float16", "NUM_THREADS": "2", "TEST_MACHETE": "1", "TEST_STEPS": side}
    Run(
        checkouts()["2.6"],
        folder,
        plan,
        {f"FASTDEPLOY_OPS_{name}": value for name, value in variables.items()},
    )
    paths = {kind: folder / f"step-{kind}.json" for kind in served.kinds}
    if not all(path.exists() for path in paths.values()):
        sys.exit(last_words(folder))
    return {
        kind: recording.Step.of(json.loads(path.read_text()) | {"layers": served.layers})
        for kind, path in paths.items()
    }


def share_state(sides):
    """Requests start in other steps from run to run, so our side gets the lengths and blocks of the other."""
    theirs, ours = (sides[side] for side in recording.SIDES)
    their_calls = {call.name: call for call in theirs.calls if not call.name.startswith("paddle.")}
    for call in (call for call in ours.calls if call.name in their_calls):
        for their, own in zip(their_calls[call.name].arguments, call.arguments, strict=True):
            source, target = (
                isinstance(tensor, dict) and step.buffers.get(tensor["memory"])
                for step, tensor in ((theirs, their), (ours, own))
            )
            if source and target and source.shape == target.shape:
                target.contents = source.contents
    return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SERVED, default=list(SERVED))
    for name in parser.parse_args().models:
        sides = {side: record(SERVED[name], side) for side in recording.SIDES}
        steps = {
            kind: share_state({side: sides[side][kind] for side in sides}) for kind in SERVED[name].kinds
        }
        recording.save(name.replace(", ", "-"), steps)


if __name__ == "__main__":
    main()
