"""Time PyTorch, FlashInfer and vLLM on the same inputs. This needs no Paddle."""

import itertools
from importlib import import_module

import torch

from benchmarks.peers import TIMER
from benchmarks.support.inputs import BATCHES
from benchmarks.support.results import Run, run_parser

GROUPS = ("sampling", "attention", "prefill", "compression", "experts", "decode", "latent", "vision")


def main() -> None:
    parser = run_parser("benchmarks.peers", __doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="(default: all)")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=list(BATCHES), help="(default: %(default)s)"
    )
    options = parser.parse_args()
    TIMER.is_cold = not options.warm
    run = Run.start(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", options)
    for group, batch in itertools.product(options.groups, options.batches):
        for case, peer, call in import_module(f"benchmarks.peers.{group}").cases(batch):
            run.add(case, peer, batch, time := TIMER.replayed(call))
            print(f"{f'{case}: {peer}, B = {batch}':100}{time:10.1f}", flush=True)
        run.save(options.output)


if __name__ == "__main__":
    main()
