"""Time FastDeploy's own calls under the swap, eagerly, on the tests' stand-in for its worker."""

import importlib
import logging
import os
import statistics
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from fastdeploy_ops._drop_in.upstream import OPS_MODULE

import fastdeploy_ops
from benchmarks.support import timing
from benchmarks.support.case import tensor
from benchmarks.support.inputs import VOCAB
from benchmarks.support.results import run_parser
from fastdeploy_ops._drop_in import plugin
from fastdeploy_ops._library import library

STAND_IN = Path(__file__).resolve().parents[1] / "unittests/drop_in/stand_in"
MAX_LENGTH, PROMPT, GENERATED, HIDDEN = 32_768, 1024, 1024, 4096
CALLS, RUNS = 100, 41


def start(release: str, is_exact: bool) -> Any:
    """Returns the worker's module, in a FastDeploy that has just been imported and swapped."""
    for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
        del sys.modules[name]
    os.environ.update(
        STAND_IN_RELEASE=release, FD_PLUGINS="", FASTDEPLOY_OPS="swap", FASTDEPLOY_OPS_STRICT="1"
    )
    os.environ["FASTDEPLOY_OPS_EXACT_VERIFY"] = str(int(is_exact))
    plugin.register()
    worker: Any = importlib.import_module("fastdeploy.worker.worker_process")
    worker.input_batch.VOCAB = VOCAB
    return worker


@cache
def logits_of(rows: int) -> paddle.Tensor:
    logits = 2 * np.random.default_rng(0).standard_normal((rows, VOCAB), np.float32)
    logits[:, :3] = -np.inf  # The end token is among these.
    return tensor(logits, "float32")


class Batch:
    """Requests in mid-generation, each with every penalty, top-k 50 and top-p 0.9. None of them stops."""

    def __init__(self, worker: Any, slots: int, rows_per_slot: int) -> None:
        rng = np.random.default_rng(0)
        self.runner = worker.gpu_model_runner.GPUModelRunner(
            "plain" if rows_per_slot == 1 else "ngram", slots, MAX_LENGTH
        )
        self.state = state = self.runner.share_inputs
        self.assign = importlib.import_module("fastdeploy").assign
        self.runner.use_slots(slots)
        text = np.full((slots, MAX_LENGTH), -1)
        text[:, : PROMPT + GENERATED] = rng.integers(3, VOCAB, (slots, PROMPT + GENERATED))
        texts = {"token_ids_all": text, "prompt_ids": text, "pre_ids": np.roll(text, -PROMPT, 1)}
        contents = {name: own for name, own in texts.items() if name in self.runner.tensors}
        settings = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "infer_seed": np.arange(slots)[:, None]}
        penalties = {"penalty_score": 1.1, "frequency_score": 0.2, "presence_score": 0.1}
        lengths = {
            "prompt_lens": PROMPT,
            "seq_lens_decoder": PROMPT + GENERATED,
            "seq_lens_this_time": rows_per_slot,
        }
        for name, value in (
            contents | settings | penalties | lengths | {"stop_flags": 0, "block_tables": 0}
        ).items():
            self.assign(state[name], value)
        state["draft_tokens"] = tensor(rng.integers(3, VOCAB, (slots, 2)), "int64")
        state["cu_seqlens_q_output"] = tensor(np.arange(slots + 1) * rows_per_slot)
        self.logits = logits_of(slots * rows_per_slot)
        self.metadata = worker.input_batch.sampling_metadata(state)

    def timed(self, call: timing.Call, calls: int = CALLS) -> float:
        """Calls in a row, and one wait."""
        time = timing.TIMER.median(call, calls, RUNS, lambda: self.assign(self.state["step_idx"], GENERATED))
        if self.state["stop_flags"].numpy().any():
            raise RuntimeError("A request stopped, so later calls did less work.")
        return time

    def sampler_call(self, release: str) -> timing.Call:
        rest: tuple[Any, ...] = ()
        if self.runner.guesses:
            rest = MAX_LENGTH, self.state, *((self.logits.shape[0], 8) if release == "2.6" else ())
        return partial(self.runner.sampler.forward_cuda, self.logits, self.metadata, *rest)


def plain_step(batch: Batch) -> dict[str, timing.Call]:
    """The calls of a 2.5 step that reach our ops, in order."""
    gpu: Any = importlib.import_module(OPS_MODULE)
    pick: Callable[[str], list[Any]] = partial(
        importlib.import_module("fastdeploy.worker.gpu_model_runner").pick, batch.state
    )
    slots = batch.logits.shape[0]
    hidden, starts = tensor(np.zeros((slots, HIDDEN)), "bfloat16"), tensor(np.arange(slots + 1))
    tokens = tensor(np.full((slots, 1), 5), "int64")
    arguments = {
        "recover_decode_task": (
            *pick("stop this enc dec step_seq_lens_decoder block_tables parked"),
            None,
            None,
            None,
            64,
            0,
        ),
        "get_padding_offset": (*pick("input_ids this"), None, None, slots),
        "rebuild_padding": (hidden, starts, *pick("this dec enc"), None, None, None, False),
        "set_value_by_flags_and_idx": pick("pre_ids input_ids this enc dec step stop"),
        "Sampler": (),
        "limit_thinking_content_length": (
            tokens,
            *pick("max_think_lens max_reply_lens step limit_think_status stop eos inject_token_ids"),
            11,
            False,
        ),
        "set_stop_value_multi_ends": (
            tokens,
            *pick("stop this eos next_tokens pre_ids step stop_seqs stop_seqs_len min_dec_len"),
            False,
        ),
        "update_inputs_v1": (
            *pick("stop not_need_stop_device this enc dec step_seq_lens_decoder prompt_lens"),
            tokens,
            *pick("input_ids block_tables next_tokens parked"),
            64,
        ),
    }
    return {
        name: partial(getattr(gpu, name), *own) if own else batch.sampler_call("2.5")
        for name, own in arguments.items()
    }


def wrapper_cost(call: Any) -> float:
    """On the CPU and with no slots, where the op itself takes least."""
    arguments = [own.cpu()[:0] if isinstance(own, paddle.Tensor) else own for own in call.args]
    direct = getattr(library(), fastdeploy_ops.swap_report()[call.func.__name__]["form"])
    pairs = (
        (timing.eager(partial(call.func, *arguments)), timing.eager(partial(direct, *arguments)))
        for _ in range(5)
    )
    return statistics.median(wrapped - bare for wrapped, bare in pairs)


def main() -> None:
    parser = run_parser("benchmarks.swap", __doc__)
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[2, 8, 32, 256], help="rows of logits, each even"
    )
    options = parser.parse_args()
    sys.path.insert(0, str(STAND_IN))
    logging.getLogger("fastdeploy_ops").setLevel(logging.ERROR)
    run, bandwidth = timing.start_run(options), timing.bandwidth()

    for rows in options.rows:
        run.add("one read of the logits", "bandwidth limit", rows, rows * VOCAB * 4 / bandwidth)
        for release in ("2.5", "2.6"):
            for name, rows_per_slot, is_exact in (
                ("Sampler", 1, False),
                ("SpeculativeSampler, default rule", 2, False),
                ("SpeculativeSampler, exact rule", 2, True),
            ):
                batch = Batch(start(release, is_exact), rows // rows_per_slot, rows_per_slot)
                case, call = f"{name}, {release}", batch.sampler_call(release)
                run.add(case, "ours, eager", rows, batch.timed(call))
                if timing.on_gpu() and release == "2.6":  # Its seeds are on the GPU.
                    run.add(case, "ours, graph", rows, timing.replayed(call, 20, 2))
                run.add(case, "ours, with a wait each", rows, batch.timed(call, 1))

    batch = Batch(start("2.5", False), 32, 1)
    calls, case = plain_step(batch), "a plain 2.5 step"
    run.add(case, "ours, eager", 32, batch.timed(lambda: [call() for call in calls.values()]))
    for name, call in calls.items():
        run.add(case, name, 32, batch.timed(call))
    run.add(case, "the swap's wrapper", 32, wrapper_cost(calls["set_value_by_flags_and_idx"]))
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
