"""Time FastDeploy's own calls under the swap, eagerly, on the tests' fake of its extension and samplers."""

import importlib
import logging
import os
import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import fastdeploy_ops
from benchmarks.support import timing
from benchmarks.support.case import tensor
from benchmarks.support.inputs import VOCAB
from benchmarks.support.results import run_parser
from fastdeploy_ops._drop_in import plugin
from fastdeploy_ops._library import library
from fastdeploy_ops._upstream.modules import OPS_MODULE, SAMPLERS_MODULE

MAX_LENGTH, PROMPT, GENERATED, HIDDEN = 32_768, 1024, 1024, 4096
CALLS, RUNS = 100, 41
# The tests have no type annotations.
fake_batch: Any = importlib.import_module("unittests.drop_in.fake.batch")
fake_package: Any = importlib.import_module("unittests.drop_in.fake.package")


def start(folder: str, release: str, is_exact: bool) -> str:
    """Import and swap a fake of that release anew, and return the release."""
    site = tempfile.mkdtemp(dir=folder)
    fake_package.write_package(Path(site), release)
    sys.path.insert(0, site)
    fake_package.forget_fastdeploy()
    os.environ.update(FASTDEPLOY_OPS="swap", FASTDEPLOY_OPS_STRICT="1")
    os.environ["FASTDEPLOY_OPS_EXACT_VERIFY"] = str(int(is_exact))
    plugin.register()
    return release


@cache
def logits_of(rows: int) -> paddle.Tensor:
    logits = 2 * np.random.default_rng(0).standard_normal((rows, VOCAB), np.float32)
    logits[:, :3] = -np.inf  # The end token is among these.
    return tensor(logits, "float32")


class Batch:
    """The requests are in mid-generation, with every penalty, top-k 50 and top-p 0.9. None of them stops."""

    def __init__(self, release: str, slots: int, rows_per_slot: int) -> None:
        rng, self.guesses = np.random.default_rng(0), rows_per_slot - 1
        samplers: Any = importlib.import_module(SAMPLERS_MODULE)
        kind = samplers.SpeculativeSampler if self.guesses else samplers.Sampler
        self.sampler = kind(fake_batch.FDConfig())
        # In 2.6 this asks for the rule of candidates, unless the variable overrules it.
        self.sampler.verify_strategy = samplers.VerifyStrategy.TOPP
        self.state = fake_batch.new_state(release, slots, MAX_LENGTH, VOCAB, 2 * self.guesses, rows_per_slot)
        self.state["draft_tokens"] = tensor(rng.integers(3, VOCAB, (slots, 2)), "int64")
        text = np.full((slots, MAX_LENGTH), -1)
        text[:, : PROMPT + GENERATED] = rng.integers(3, VOCAB, (slots, PROMPT + GENERATED))
        texts = {"prompt_ids": text, "pre_ids": np.roll(text, -PROMPT, 1)}
        fake_batch.fill(
            self.state,
            **{"token_ids_all": text} if release == "2.6" else texts,
            temperature=0.8,
            top_k=50,
            top_p=0.9,
            infer_seed=np.arange(slots)[:, None],
            penalty_score=1.1,
            frequency_score=0.2,
            presence_score=0.1,
            prompt_lens=PROMPT,
            seq_lens_decoder=PROMPT + GENERATED,
        )
        self.logits = logits_of(slots * rows_per_slot)
        self.metadata = fake_batch.sampling_metadata(release, self.state)

    def timed(self, call: timing.Call, calls: int = CALLS) -> float:
        """Time calls in a row, and one wait."""
        time = timing.TIMER.median(call, calls, RUNS, lambda: fake_batch.fill(self.state, step_idx=GENERATED))
        if self.state["stop_flags"].numpy().any():
            raise RuntimeError("A request stopped, so later calls did less work.")
        return time

    def sampler_call(self, release: str) -> timing.Call:
        rest: tuple[Any, ...] = ()
        if self.guesses:
            rest = MAX_LENGTH, self.state, *((self.logits.shape[0], 8) if release == "2.6" else ())
        return partial(self.sampler.forward_cuda, self.logits, self.metadata, *rest)


def plain_step(batch: Batch) -> dict[str, timing.Call]:
    """Time the calls of a 2.5 step that reach our ops, in order."""
    gpu: Any = importlib.import_module(OPS_MODULE)
    slots = batch.logits.shape[0]
    # Only the ops around the samplers read these.
    others = {
        "this": batch.state["seq_lens_this_time"],
        "enc": batch.state["seq_lens_encoder"],
        "dec": batch.state["seq_lens_decoder"],
        "stop": batch.state["stop_flags"],
        "step": batch.state["step_idx"],
        "parked": batch.state["is_block_step"],
        "eos": batch.state["eos_token_id"],
        "block_tables": tensor(np.zeros((slots, MAX_LENGTH // 64))),
        "max_think_lens": tensor(np.full((slots, 1), -1)),
        "max_reply_lens": tensor(np.full((slots, 1), -1)),
        "inject_token_ids": tensor(np.array([[12], [11]]), "int64"),
        "stop_seqs": tensor(np.full((slots, 2, 3), -1), "int64"),
        "stop_seqs_len": tensor(np.zeros((slots, 2))),
        "not_need_stop_device": tensor(np.zeros(1), "bool"),
    }

    def pick(names: str) -> list[Any]:
        return [others[name] if name in others else batch.state[name] for name in names.split()]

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
        name: partial(getattr(gpu, name), *values) if values else batch.sampler_call("2.5")
        for name, values in arguments.items()
    }


def wrapper_cost(call: Any) -> float:
    """The wrapper is timed on the CPU and with no slots, where the op itself takes least."""
    arguments = [value.cpu()[:0] if isinstance(value, paddle.Tensor) else value for value in call.args]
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
    folder = tempfile.TemporaryDirectory()
    logging.getLogger("fastdeploy_ops").setLevel(logging.ERROR)
    run, bandwidth = timing.start_run(options), timing.bandwidth()

    for rows in options.rows:
        run.add("one read of the logits", "bandwidth limit", rows, rows * VOCAB * 4 / bandwidth)
        for release in ("2.5", "2.6"):
            for name, rows_per_slot, is_exact in (
                ("Sampler", 1, False),
                ("SpeculativeSampler, rule of candidates", 2, False),
                ("SpeculativeSampler, exact rule", 2, True),
            ):
                batch = Batch(start(folder.name, release, is_exact), rows // rows_per_slot, rows_per_slot)
                case, call = f"{name}, {release}", batch.sampler_call(release)
                run.add(case, "ours, eager", rows, batch.timed(call))
                if timing.on_gpu() and release == "2.6":  # Its seeds are on the GPU.
                    run.add(case, "ours, graph", rows, timing.replayed(call, 20, 2))
                run.add(case, "ours, with a wait each", rows, batch.timed(call, 1))

    batch = Batch(start(folder.name, "2.5", False), 32, 1)
    calls, case = plain_step(batch), "a plain 2.5 step"
    run.add(case, "ours, eager", 32, batch.timed(lambda: [call() for call in calls.values()]))
    for name, call in calls.items():
        run.add(case, name, 32, batch.timed(call))
    run.add(case, "the swap's wrapper", 32, wrapper_cost(calls["set_value_by_flags_and_idx"]))
    folder.cleanup()
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
