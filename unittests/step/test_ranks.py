"""Two ranks run under paddle.distributed.launch, on loopback."""

import json

from fastdeploy_ops._build.cache import CachedBuild
from fastdeploy_ops._build.parts import with_needs
from fastdeploy_ops._build.target import find_target
from unittests.support.processes import ProcessCase
from unittests.support.queues import Queue

WORKER = """
    import json, os, shutil, sys, time
    import numpy as np, paddle, fastdeploy_ops as ops
    from fastdeploy_ops._build import cache

    def build_parts(target, names, objects, folder):
        with open("builds", "a") as log:
            print(*names, file=log)
        while len([name for name in os.listdir() if name.startswith("started")]) < 2:
            time.sleep(0.1)
        time.sleep(1)
        for name in map(cache.file_name, names):
            shutil.copy(os.path.join(sys.argv[1], name), folder)

    cache.build_parts, rank = build_parts, paddle.distributed.get_rank()
    open(f"started{rank}", "w").close()
    paddle.set_device("cpu")
    paddle.seed(5)
    probs = paddle.to_tensor(np.full((8, 1000), 0.001, "float32"))
    seeds, top_p = paddle.to_tensor(np.arange(8)), paddle.to_tensor([0.9] * 8)
    tokens = [ops.sample_tokens(probs, seeds, seeds).tokens]
    tokens += [ops.rejection_top_p_sampling(probs, top_p, None, seed) for seed in (7, -1, -1)]
    ops.save_output(paddle.to_tensor([[100 + rank]]), paddle.to_tensor([True]), rank, False)
    json.dump([draw.numpy().ravel().tolist() for draw in tokens], open(f"tokens{rank}", "w"))
"""


class TestRanks(ProcessCase):
    def test_one_build_the_same_tokens_and_one_message(self):
        queue, number = Queue.create_unused("/dev/shm")
        self.addCleanup(queue.remove)
        build = CachedBuild(find_target())
        build.parts(with_needs("sampling"))
        self.launch(
            self.write("worker.py", WORKER),
            build.folder,
            FASTDEPLOY_OPS_LIBRARY="",
            FASTDEPLOY_OPS_CACHE=str(self.folder / "cache"),
            INFERENCE_MSG_QUEUE_ID=str(number),
        )
        self.assertEqual((self.folder / "builds").read_text(), "core step sampling\n")
        first, second = (json.loads((self.folder / f"tokens{rank}").read_text()) for rank in range(2))
        self.assertEqual(first, second)
        self.assertEqual(len({*map(tuple, first)}), 4)
        self.assertEqual((queue.receive()[:4], queue.receive()), ([1, 1, 1, 100], None))
