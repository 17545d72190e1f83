"""This module holds the trial of one configuration, and calls the referee if the ops disagree."""

from collections.abc import Callable
from dataclasses import dataclass

from fastdeploy_ops._upstream.calls import Call, arrays_of, other_result_count, outcome_of, run_on_copies
from fastdeploy_ops._upstream.differences import as_text
from fastdeploy_ops._upstream.form import Form, Function
from fastdeploy_ops._upstream.record import OpRecord, Referee


class SampleRefusedError(Exception):
    """Ours refused a sample, so it refuses the configuration."""

    def __init__(self, refusal: Exception) -> None:
        super().__init__(refusal)
        self.refusal = refusal


@dataclass(frozen=True)
class Ruling:
    """A ruling ends a trial in which the ops did not agree. It has a `case` if a referee made it."""

    ours_serves: bool
    detail: str
    case: str = ""


@dataclass(frozen=True)
class _Departure:
    """This is an op's first sample that does not fit the reference."""

    text: str
    has_nan: bool = False
    has_raised: bool = False


class TrialRun:
    def __init__(
        self,
        record: OpRecord,
        form: Form,
        theirs: Function,
        find_op: Callable[[str], Function],
        refusals: tuple[type[Exception], ...],
    ) -> None:
        assert record.trial
        self._trial, self._compare = record.trial, record.trial.compare or record.compare
        self._form, self._theirs, self._weights = form, theirs, record.weights
        self._find_op, self._refusals = find_op, refusals

    def ruling(self, real: Call) -> Ruling | None:
        """Return None if the ops agree."""
        referee = self._trial.referee
        if referee and (fault := referee.fatal_fault(real)):
            return self._ruling_on_ours_alone(referee, real, f"FastDeploy's was not called, since {fault}")
        for title, call in self._trial.samples(real, self._find_op):
            # Ours goes first, since a call that it refuses could make theirs signal another server.
            try:
                ours = run_on_copies(self._form, call, self._weights)
            except self._refusals as refusal:
                raise SampleRefusedError(refusal) from None
            try:
                returned = self._theirs(*call.values())
            except Exception as error:
                if not referee:
                    raise
                return self._ruling_on_both(referee, real, f"in {title}, FastDeploy's raised {error!r}")
            # No reference can excuse these, since FastDeploy's callers unpack the results.
            if found := other_result_count(self._form, returned):
                return Ruling(False, f"in {title}, {as_text(found)}")
            if found := self._compare(call, outcome_of(self._form, call, returned, self._weights), ours):
                why = f"in {title}, {as_text(found)}"
                return self._ruling_on_both(referee, real, why) if referee else Ruling(False, why)
        return None

    def _ruling_on_ours_alone(self, referee: Referee, real: Call, why: str) -> Ruling:
        if ours := self._departure(referee, real, is_ours=True):
            return Ruling(False, f"{why}. Ours: {ours.text}", "neither fits the reference")
        return Ruling(True, why, "only ours fits the reference")

    def _ruling_on_both(self, referee: Referee, real: Call, disagreement: str) -> Ruling:
        ours = self._departure(referee, real, is_ours=True)
        theirs = self._departure(referee, real, is_ours=False)
        if not theirs:
            if ours:
                return Ruling(False, f"ours: {ours.text}", "only FastDeploy's fits the reference")
            return Ruling(False, disagreement, "both fit the reference")
        fault = f"FastDeploy's: {theirs.text}"
        if ours:
            return Ruling(False, f"{fault}. Ours: {ours.text}", "neither fits the reference")
        if doubt := self._sign_of_another_meaning(referee, real, theirs):
            return Ruling(False, f"{fault}. {doubt}", "the meaning may have changed")
        return Ruling(True, fault, "only ours fits the reference")

    def _sign_of_another_meaning(self, referee: Referee, real: Call, theirs: _Departure) -> str:
        """An error or NaN is no meaning. But an op that raises on every sample may expect other arguments."""
        fits_a_control = False
        for title, control in referee.controls(real).items():
            found = self._departure(referee, control, is_ours=False)
            if found and not (found.has_nan or found.has_raised):
                return f"It also departs from the reference in the control with {title}"
            fits_a_control |= not found
        return "" if fits_a_control or theirs.has_nan else "It fits the reference in no control"

    def _departure(self, referee: Referee, real: Call, is_ours: bool) -> _Departure | None:
        """Each op gets fresh samples, so that no step starts from what the other op wrote."""
        op = self._form.run if is_ours else self._theirs
        for title, call in self._trial.samples(real, self._find_op):
            given = call | arrays_of(call)
            try:
                returned = op(*call.values())
            except Exception as error:
                if is_ours and isinstance(error, self._refusals):
                    raise SampleRefusedError(error) from None
                return _Departure(f"in {title}, it raised {error!r}", has_raised=True)
            if found := other_result_count(self._form, returned):
                return _Departure(f"in {title}, {as_text(found)}")
            if misfit := referee.misfit(given, outcome_of(self._form, call, returned, self._weights)):
                return _Departure(f"in {title}, {misfit.text}", misfit.has_nan)
        return None
