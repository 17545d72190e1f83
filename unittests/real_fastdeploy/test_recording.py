"""With FASTDEPLOY_OPS_TEST_RECORD=1, this replaces each release's calls in the committed recordings."""

import collections
import dataclasses
import os
import pickle
import tempfile
import zlib
from pathlib import Path

from filelock import FileLock

from fastdeploy_ops._upstream.modules import MODEL_PARTS, SAMPLERS
from unittests.real_fastdeploy import servers
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.recorder import is_queue_op, recorded_in
from unittests.support import recordings

# Compressed bytes of one op's calls in a release. Its smallest call on each server is kept even past that.
BUDGET, ATTENTION_BUDGET = 16_000, 90_000


def _size(call):
    return len(zlib.compress(pickle.dumps(call), 1))


def chosen_calls(release, folders):
    """Take each server's folder by its name. Of each kind of call, the smallest is a candidate."""
    chosen, by_op = [], collections.defaultdict(dict)
    for server, folder in folders.items():
        messages = []
        for kind, saved in recorded_in(folder):
            call = dataclasses.replace(saved, release=release, server=server)
            if is_queue_op(call.op):
                messages.append(call)
            else:
                by_op[call.op].setdefault((server, kind), []).append((_size(call), call))
        chosen += messages
    for op, kinds in by_op.items():
        budget = ATTENTION_BUDGET if op == "append_attention" else BUDGET
        candidates = {key: min(calls, key=lambda sized: sized[0]) for key, calls in kinds.items()}
        spent, sources, seen = 0, set(), set()
        for (server, kind), (size, call) in sorted(candidates.items(), key=lambda item: item[1][0]):
            if server not in sources or (kind not in seen and spent + size <= budget):
                chosen.append(call)
                spent += size
                sources.add(server)
                seen.add(kind)
    return chosen


if "FASTDEPLOY_OPS_TEST_RECORD" in os.environ:

    class TestRecording(CheckoutCase):
        def test_the_calls_of_runs_that_the_numpy_model_accepts_are_saved(self):
            release, runs = (
                self.checkout.release,
                {server: servers.started(server, self.checkout) for server in servers.SERVERS},
            )
            for server, run in runs.items():
                for scenario in run.plan["scenarios"]:
                    self.assertEqual(server.faults(run, scenario), [], scenario)
            calls = chosen_calls(release, {server.name: run.folder for server, run in runs.items()})
            processes = (process for run in runs.values() for process in run.processes())
            served = {op for process in processes for op, entry in process["ops"].items() if entry["served"]}
            self.assertEqual({call.op for call in calls}, served - {*SAMPLERS, *MODEL_PARTS})
            with FileLock(Path(tempfile.gettempdir(), "fastdeploy-recordings.lock")):
                calls += [call for call in recordings.load() if call.release != release]
                recordings.PATH.write_bytes(recordings.packed(sorted(calls, key=lambda call: call.release)))
