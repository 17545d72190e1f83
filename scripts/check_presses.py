"""Check the presses against kvpress's recorded outputs: python scripts/check_presses.py FILE.npz

The file holds one layer's inputs under `in/`, a JSON list `cases` of {id, layer, press}, and each case's
`keep`, with its `scores`, `keys` and `sketch` where it has them. docs/presses.md describes it.
"""

import argparse
import json
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fastdeploy_ops import presses
from fastdeploy_ops.cache import PagedCache

Golden = Mapping[str, NDArray[Any]]
BLOCK_SIZE = 16
DUO_SINK = 4
DUO_RECENT = 8


def rows(heads: NDArray[Any]) -> paddle.Tensor:
    """Return [1, heads, tokens, D] as the cache takes it."""
    return paddle.to_tensor(np.ascontiguousarray(heads[0].swapaxes(0, 1)).reshape(heads.shape[2], -1))


class Case:
    def __init__(self, golden: Golden, description: Mapping[str, Any]) -> None:
        self.golden = golden
        self.layer = description["layer"]
        self.expected = {
            key.split("/")[1]: golden[key] for key in golden if key.split("/")[0] == description["id"]
        }
        self.has_tie = description.get("tie_at_cut", False)
        _, self.heads, self.tokens, size = golden["in/k"].shape
        self.layers = len(golden["in/duo_scores"])
        self.blocks = self.heads * (self.tokens // BLOCK_SIZE + 1)
        pools = (paddle.empty([self.blocks, BLOCK_SIZE, size], "float32") for _ in range(2))
        self.cache = PagedCache(
            *pools, layers=self.layers, kv_heads=self.heads, slots=1, max_length=self.tokens
        )
        weights = [paddle.to_tensor(golden["in/wo"].reshape(-1, golden["in/wo"].shape[2]))] * self.layers
        model = presses.ModelInfo(frequencies=golden["in/inv_freq"], output_weights=weights)
        self.context, self.press = presses.Context(self.cache, 0, model), self.build(description["press"])

    def build(self, description: Any) -> Any:
        if isinstance(description, list):
            return [self.build(inner) for inner in description]
        if not isinstance(description, dict):
            return description
        name = description["name"]
        golden = self.golden
        options = {key: self.build(value) for key, value in description.items() if key != "name"}

        def in_each_layer(key: str, *leading: int) -> NDArray[Any]:
            return np.broadcast_to(golden[key], (*leading, self.layers, *golden[key].shape))

        if name == "Chunk":
            options["kvpress_positions"] = True
        elif name == "QFilter":
            options["data"] = in_each_layer("in/q_filter")
        elif name == "ExpectedAttentionStats":
            options["data"] = {"mean": in_each_layer("in/q_mean"), "covariance": in_each_layer("in/q_cov")}
        elif name == "LUKV":
            options["data"] = in_each_layer("in/lukv_prune", 99)
        elif name == "DuoAttention":
            options["data"] = {"scores": golden["in/duo_scores"], "sink": DUO_SINK, "recent": DUO_RECENT}
        return getattr(presses, f"{name}Press")(**options)

    def feed(self, start: int, end: int) -> None:
        q, k, v = (rows(self.golden[f"in/{name}"][:, :, start:end]) for name in ("q_pre", "k_pre", "v"))
        angles = self.context.angles(np.arange(self.tokens))
        tables = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
        with self.cache.step([end - start], self.layer):
            self.cache.attend(self.layer, q, k, v, paddle.arange(start, end), *tables)
        self.press.compress(self.context, self.layer, q, k)
        if not start:
            self.press.finish(self.context)

    @contextmanager
    def watched(self) -> Iterator[list[NDArray[Any]]]:
        """Give the press the recorded random matrix, and collect the scores that it selects by."""
        seen = []
        best = presses.Layer.best

        def select(layer: presses.Layer, scores: Any, counts: Any) -> Any:
            seen.append(scores.numpy())
            return best(layer, scores, counts)

        def sketch(layer: presses.Layer, *shape: int) -> paddle.Tensor:
            return paddle.to_tensor(self.expected["sketch"].reshape(shape))

        with mock.patch.multiple(presses.Layer, best=select, sketch=sketch):
            yield seen

    def problems(self) -> Iterator[str]:
        steps = self.expected.get("steps", np.array([self.tokens]))
        lengths = []
        with self.watched() as scores:
            for end, count in zip(np.cumsum(steps).tolist(), steps.tolist(), strict=True):
                self.feed(end - count, end)
                lengths.append(int(self.cache.lengths(0).max()))
        if "lengths" in self.expected and lengths != self.expected["lengths"].tolist():
            yield f"lengths {lengths}"
        if "scores" in self.expected and scores:
            yield from differences("scores", scores[-1], self.expected["scores"][0])
        elif "scores" in self.expected:
            yield "no scores"

        held = self.cache.lengths(0)[self.layer]
        keep = self.expected["keep"][0]
        if self.blocks - self.cache.free_blocks != (-(-held // BLOCK_SIZE)).sum():
            yield "blocks were not freed"
        keys, values = (dense.numpy() for dense in self.cache.read(0, self.layer))
        for head, marks in enumerate(keep):
            # Values move unchanged, so they show which tokens survived.
            kept = self.golden["in/v"][0, head, : len(marks)][marks]
            if not self.has_tie and not np.array_equal(values[head, : held[head]], kept):
                yield f"head {head} keeps other tokens"
        if held.sum() != keep.sum():
            yield f"{held.sum()} tokens kept, not {keep.sum()}"
        if "keys" in self.expected and not self.has_tie:
            yield from differences("keys", keys, self.expected["keys"][0])


def differences(name: str, got: NDArray[Any], expected: NDArray[Any]) -> Iterator[str]:
    if got.shape != expected.shape:
        yield f"{name} of shape {got.shape}, not {expected.shape}"
    elif not np.allclose(got, expected, rtol=1e-4, atol=1e-5):
        yield f"{name} differ by up to {np.abs(got - expected).max():.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    try:
        golden = dict(np.load(path))
        cases = json.loads(golden["cases"].item())
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        sys.exit(f"{path} is not an .npz file with a list of cases: {error!r}")
    paddle.set_device("cpu")  # The GPU's attention takes no float32.
    passed = 0
    for case in cases:
        try:
            problems = list(Case(golden, case).problems())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problems = [repr(error)]
        print(f"{case['id']:24}{'; '.join(problems) or 'ok'}")
        passed += not problems
    print(f"{passed} of {len(cases)} cases match")
    sys.exit(passed != len(cases))


if __name__ == "__main__":
    main()
