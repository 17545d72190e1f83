"""Calls that FastDeploy's releases made of our ops. unittests/fixtures/README.md describes the file."""

import dataclasses
import io
import json
import lzma

import numpy as np

from unittests.support.processes import ROOT

PATH = ROOT / "unittests/fixtures/fastdeploy_calls.npz.xz"
FORMAT_VERSION = 1


@dataclasses.dataclass
class StoredTensor:
    """`shares` is the position of an argument that starts at the same address, and is at least as large."""

    array: np.ndarray
    on_host: bool = False
    has_gaps: bool = False
    shares: int | None = None


@dataclasses.dataclass
class RecordedCall:
    """The last arguments were passed by the `keywords`. `written` has those that changed, by position."""

    release: str
    server: str
    scenario: str
    op: str
    arguments: list
    keywords: list
    written: dict
    results: list

    def __str__(self):
        return f"{self.op} of {self.release}, in {self.scenario} on {self.server}"


def packed(calls):
    """Returns the file's bytes. One stream for all arrays lets similar ones share their bits."""
    numbers, arrays = {}, {}

    def encode(value):
        if isinstance(value, np.ndarray):
            number = numbers.setdefault((value.dtype.str, value.shape, value.tobytes()), len(numbers))
            arrays[str(number)] = value
            return {"array_number": number}
        return value.item() if isinstance(value, np.generic) else vars(value)

    index = json.dumps({"format_version": FORMAT_VERSION, "calls": calls}, default=encode)
    np.savez(file := io.BytesIO(), index=np.frombuffer(index.encode(), np.uint8), **arrays)
    return lzma.compress(file.getvalue(), preset=9)


def load(path=PATH):
    arrays = dict(np.load(io.BytesIO(lzma.decompress(path.read_bytes()))))

    def decode(fields):
        if "array_number" in fields:
            return arrays[str(fields["array_number"])]
        if "written" in fields:
            return RecordedCall(
                **fields | {"written": {int(at): new for at, new in fields["written"].items()}}
            )
        return StoredTensor(**fields) if "on_host" in fields else fields

    index = json.loads(arrays["index"].tobytes(), object_hook=decode)
    assert index["format_version"] == FORMAT_VERSION
    return index["calls"]
