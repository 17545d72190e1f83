"""What the scheduler and a runner tell each other. It is all plain data, which can be sent to another rank.

A runner knows a sequence by its slot, and a cached page by its id. It chooses the blocks itself, since a
press may keep other tokens on each rank.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.cache._elastic import SlotSize
from fastdeploy_ops.engine._outputs import Logprobs
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._scheduler.layout import Blocks


@dataclass(frozen=True)
class Setup:
    """What a runner must know of a sequence besides its tokens.

    Attributes:
        sampling: It has no `token_mask`. The masks of a sequence that `is_masked` come with each step.
        adapts_guesses: A draft guesses for it only while that pays. Otherwise it gets `most_guesses`.
        keeps_logits: Its scored rows give their logits, and no logprobs.
        observer_job: What the runner's observers should do with it, such as apply a press.
    """

    sampling: Sampling
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    is_masked: bool = False
    most_guesses: int = 0
    adapts_guesses: bool = False
    is_quantized: bool = False
    keeps_logits: bool = False
    observer_job: object = None


class Admit(NamedTuple):
    """A sequence takes an empty slot, which starts as a fork of its context's if it has one."""

    slot: int
    id: int
    tokens: list[int]
    prompt_length: int
    setup: Setup
    context_slot: int | None


class Release(NamedTuple):
    slot: int


class Rewind(NamedTuple):
    """The slot drops its newest tokens, which were wrong guesses."""

    slot: int
    tokens: int


class KeepPages(NamedTuple):
    """Pages of a slot join the prefix cache. The step's `coming` tokens may be those that fill them."""

    slot: int
    columns: dict[int, int]  # By the page's id.
    coming: int


class AttachPages(NamedTuple):
    slot: int
    ids: list[int]
    first_column: int


class DropPages(NamedTuple):
    ids: list[int]


class Resize(NamedTuple):
    sizes: Blocks


Change = Admit | Release | Rewind | KeepPages | AttachPages | DropPages | Resize


@dataclass
class Batch:
    """One forward pass. The lists have an entry for each sequence, and the dicts go by slot.

    Attributes:
        lengths: A sequence's tokens, with any that the step before is still drawing.
        counts: The tokens that it feeds, guesses included.
        first_columns: Where those start. It is None if all sequences decode, and so draw from every row.
        guesses: How many of the runner's guesses a slot's run ends with.
        drafts: How many guesses the draft should make for a slot's next step.
        catch_up_tokens: The most tokens that a draft model may read first, for slots that adapt.
        silent: The slots that draw nothing, since their prefill goes on or they are a context.
        scored: The columns whose logits score the prompt's next token.
        observed: For a pass that the observers see: of how many of a slot's last rows.
        by_layer: They see each layer before the next one grows, and not after the pass.
        unshared: The slots that then copy the pages that they still share with the prefix cache.
    """

    ids: list[int]
    slots: list[int]
    lengths: list[int]
    counts: list[int]
    first_columns: list[int] | None = None
    guesses: dict[int, int] = field(default_factory=dict)
    drafts: dict[int, int] = field(default_factory=dict)
    catch_up_tokens: int = 0
    silent: set[int] = field(default_factory=set)
    scored: dict[int, range] = field(default_factory=dict)
    observed: dict[int, int] = field(default_factory=dict)
    by_layer: bool = False
    unshared: list[int] = field(default_factory=list)


class StepPlan(NamedTuple):
    """A runner makes the changes in order, runs the batches, and then measures some slots.

    Attributes:
        unsettled: For each slot, the guesses that the step before is still verifying. The plan counts them
            all as accepted, and the device corrects that.
    """

    changes: list[Change]
    batches: list[Batch]
    measured: list[int]
    unsettled: dict[int, int]


class Launch(NamedTuple):
    """What a runner knows as soon as it has queued a step.

    Attributes:
        wanted_masks: For the id of each masked sequence that draws: its number of guesses.
        drafted: For the id of each sequence that the draft is guessing for: how many tokens.
        caught_up: The tokens that a draft model has read first.
    """

    pool_sizes: Blocks
    slot_sizes: list[SlotSize]
    wanted_masks: dict[int, int]
    drafted: dict[int, int]
    caught_up: int


class Draws(NamedTuple):
    """A batch's new tokens. An empty run means that the model gave no usable logit."""

    ids: list[int]
    runs: list[list[int]]
    logprobs: list[list[Logprobs] | None]


# For some rows of a prompt: the next token's logprobs, or the logits.
PromptScores = list[Logprobs] | NDArray[np.float32]


class Report(NamedTuple):
    """What an observer has done to a sequence. An error ends that sequence."""

    cache_bytes: tuple[int, int] = (0, 0)
    kept_tokens: NDArray[np.bool_] | None = None
    position_shift: int = 0
    error: BaseException | None = None


@dataclass
class StepResult:
    """What a step gave. Sequences go by their ids here, since their slots may have changed hands.

    Attributes:
        guesses: Those for the next step. A draft's stay on the device, unless a mask needs them.
    """

    draws: list[Draws] = field(default_factory=list)
    guesses: dict[int, list[int]] = field(default_factory=dict)
    scores: list[tuple[int, PromptScores]] = field(default_factory=list)
    reports: dict[int, Report] = field(default_factory=dict)
