"""A recording has the calls of one step of a model with two layers, at its real width.

The second layer stands for all the later ones. Only small tensors keep their contents.
"""

import json
import lzma
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

RECORDINGS = Path(__file__).with_name("recordings")
SIDES = FASTDEPLOY, OURS = "FastDeploy", "ours"
PREFILL = "prefill"


@dataclass
class Buffer:
    """A buffer is memory that exists before the step. A parameter's or a cache's has its name."""

    name: str
    dtype: str
    shape: list[int]
    on_host: bool
    contents: list[Any] | None
    is_written: bool


@dataclass
class Call:
    """A tensor is {"memory": its number, "shape": its shape}. Calls of Paddle's have "paddle." in front."""

    name: str
    arguments: list[Any]
    results: list[Any]
    layer: int | None


@dataclass
class Step:
    """`handed_on` has the results of each layer, and `python_time` the last layer's outside its calls."""

    layers: int
    buffers: dict[str, Buffer]
    calls: list[Call]
    handed_on: list[list[Any]]
    python_time: float

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Step":
        buffers = {number: Buffer(**buffer) for number, buffer in fields["buffers"].items()}
        calls = [Call(**call) for call in fields["calls"]]
        return cls(fields["layers"], buffers, calls, fields["handed_on"], fields["python_time"])


# By the batch size or PREFILL, and then by the side.
Steps = dict[str, dict[str, Step]]


def models() -> list[str]:
    return sorted(path.name.removesuffix(".json.xz") for path in RECORDINGS.glob("*.json.xz"))


def save(model: str, steps: Steps) -> None:
    fields = {kind: {side: asdict(step) for side, step in sides.items()} for kind, sides in steps.items()}
    (RECORDINGS / f"{model}.json.xz").write_bytes(lzma.compress(json.dumps(fields).encode()))


def load(model: str) -> Steps:
    fields = json.loads(lzma.decompress((RECORDINGS / f"{model}.json.xz").read_bytes()))
    return {kind: {side: Step.of(step) for side, step in sides.items()} for kind, sides in fields.items()}
