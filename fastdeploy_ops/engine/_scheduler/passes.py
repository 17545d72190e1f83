"""A step's forward passes while they are planned."""

from dataclasses import dataclass, field

from fastdeploy_ops.engine._scheduler.plan import Batch
from fastdeploy_ops.engine._scheduler.policies import Route
from fastdeploy_ops.engine._scheduler.sequence import Sequence


@dataclass
class Pass:
    """The sequences of one forward pass, with the tokens that each feeds. The dicts go by slot."""

    route: Route
    sequences: list[Sequence] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    guesses: dict[int, int] = field(default_factory=dict)
    observed: dict[int, int] = field(default_factory=dict)
    unshared: list[Sequence] = field(default_factory=list)
    has_prefill: bool = False

    def add(self, sequence: Sequence, count: int, observed_rows: int = 0) -> None:
        self.sequences.append(sequence)
        self.counts.append(count)
        if self.route in (Route.OBSERVED, Route.BY_LAYER):
            self.observed[sequence.slot] = observed_rows
        if sequence.shares_pages and sequence.policy.ends_sharing(sequence, count):
            self.unshared.append(sequence)

    def batch(self) -> Batch:
        sequences = self.sequences
        batch = Batch(
            ids=[sequence.id for sequence in sequences],
            slots=[sequence.slot for sequence in sequences],
            lengths=[sequence.length for sequence in sequences],
            counts=self.counts,
            guesses=self.guesses,
            observed=self.observed,
            by_layer=self.route is Route.BY_LAYER,
            unshared=[sequence.slot for sequence in self.unshared],
        )
        if not self.has_prefill:
            return batch
        batch.first_columns = [sequence.fed for sequence in sequences]
        for sequence, count in zip(sequences, self.counts, strict=True):
            if count < sequence.unfed or sequence.end is None:
                batch.silent.add(sequence.slot)
            if columns := range(sequence.unscored.start, min(sequence.unscored.stop, sequence.fed + count)):
                batch.scored[sequence.slot] = columns
        return batch


class Passes(dict[Route, Pass]):
    def __missing__(self, route: Route) -> Pass:
        self[route] = Pass(route)
        return self[route]

    @property
    def tokens(self) -> int:
        return sum(sum(one.counts) for one in self.values())

    def in_order(self) -> list[Pass]:
        return sorted((one for one in self.values() if one.sequences), key=lambda one: one.route.value)
