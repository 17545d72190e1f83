"""A request's sample as the scheduler sees it, or a context that several samples follow."""

import itertools
from dataclasses import dataclass, field

from fastdeploy_ops.cache._elastic import SlotSize
from fastdeploy_ops.engine._scheduler.layout import Blocks
from fastdeploy_ops.engine._scheduler.plan import Setup
from fastdeploy_ops.engine._scheduler.policies import CachePolicy, Progress
from fastdeploy_ops.engine._scheduler.prefix_cache import CachedPage

NO_SLOT = -1
_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Holding:
    """The blocks that one stay in a slot is charged for. A context's outlive it while its forks run.

    Attributes:
        charged: The slot's blocks, without `pages` and without those that are `inherited` from the `parent`.
        offered_pages: How many of its first pages it has offered to the prefix cache, or taken from there.
    """

    charged: Blocks = Blocks()  # noqa: RUF009  It is immutable.
    pages: list[CachedPage] = field(default_factory=list)
    offered_pages: int = 0
    parent: "Holding | None" = None
    inherited: Blocks = Blocks()  # noqa: RUF009
    users: int = 1


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(Progress):
    """The scheduler only reads `tokens`. Their owner appends what each step has drawn.

    Attributes:
        end: The length at which it stops. A context, which draws nothing, has None.
        context: It is computed first, and this sequence starts as its fork.
        unscored: The columns whose logits are still wanted, to score the prompt.
        slack: It can decode this many tokens without a word to its policy.
        guesses: How many tokens the runner has guessed for its next step.
        unsettled: The guesses that are being verified. Until then, `length` and `fed` count them.
        cached_tokens: Those that came from the prefix cache during its first admission.
    """

    tokens: list[int]
    end: int | None
    policy: CachePolicy
    setup: Setup
    root_key: bytes
    context: "Sequence | None" = None
    unscored: range = range(0)

    id: int = field(default_factory=_ids.__next__)
    slot: int = NO_SLOT
    slack: int = 0
    guesses: int = 0
    unsettled: int = 0
    holding: Holding | None = None
    page_keys: list[bytes] = field(default_factory=list)
    admissions: int = 0
    cached_tokens: int = 0

    @property
    def is_running(self) -> bool:
        """It leaves its slot as soon as its last token is on its way, and is running until that arrives."""
        return self.slot != NO_SLOT or len(self.tokens) < self.length == self.end

    def leave_slot(self) -> None:
        self.slot, self.holding, self.shares_pages = NO_SLOT, None, False
        self.fed = self.measured_at = self.slack = self.guesses = 0
        self.size = SlotSize()

    def restart(self) -> None:
        """Forget a cache that is gone, and any token that was on its way."""
        self.leave_slot()
        self.length, self.unsettled = len(self.tokens), 0
        if self.context:
            self.context.restart()
