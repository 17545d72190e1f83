"""An op's replacement settles the form, holds the trials, and compares in shadow mode."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in import dumps
from fastdeploy_ops._drop_in.meaning import Meaning, is_in_graph
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Mismatch, Refereed, Tally, log
from fastdeploy_ops._drop_in.settings import Mode
from fastdeploy_ops._drop_in.trial_run import Ruling, SampleRefusedError, TrialRun
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords
from fastdeploy_ops._upstream.calls import (
    Call,
    Outcome,
    copied,
    other_result_count,
    outcome_of,
    run_on_copies,
)
from fastdeploy_ops._upstream.differences import as_text
from fastdeploy_ops._upstream.form import Form, Function
from fastdeploy_ops._upstream.record import Disagreement


class OpReplacement:
    refusals: tuple[type[Exception], ...] = (TypeError, ValueError)

    def __init__(self, meaning: Meaning, plan: Plan, tally: Tally) -> None:
        self.theirs, self.tally = meaning.theirs, tally
        self._meaning, self._record, self._plan = meaning, meaning.record, plan
        self._form: Form | None = None
        self._entry_point: Function | None = None  # It is set if eager calls need nothing else.
        self._configuration_of: Callable[[Sequence[Any]], Hashable] | None = None
        # For each configuration: the error that its calls raise, or None if ours serves.
        self._verdicts: dict[Hashable, Exception | None] = {}
        if meaning.form:
            self._adopt(meaning.form)

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        if self._entry_point and not keywords:
            try:
                return self._entry_point(*arguments)
            except TypeError:
                pass  # It may be a call in a static graph, or one that leaves out a default.
        form = self._form or self._settle(arguments, keywords)
        if keywords or len(arguments) != len(form.parameters):
            arguments = self._in_order(form, arguments, keywords)
        if self._configuration_of:
            self._require_trial(form, arguments)
        if paddle.in_dynamic_mode() or not form.declaration:
            return form.run(*arguments)
        if self._record.not_in_static_graphs and self.theirs:
            raise DelegatedError("static graph")
        return getattr(entry_points(), form.entry)(*arguments)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        form, record = self._form or self._settle(arguments, keywords), self._record
        call = self.by_name(arguments, keywords)
        before = copied(record.narrow(call), but=record.weights)

        def judge(result: Any) -> Mismatch | None:
            theirs = outcome_of(form, record.narrow(call), result, but=record.weights)
            save = functools.partial(self._save, form, before, theirs)
            try:
                ours = run_on_copies(form, before, record.weights)
            except Exception as error:
                return Mismatch.raised("ours", error, save)
            if found := other_result_count(form, result):
                return Mismatch(", ".join(found), as_text(found))
            if not (found := record.compare(before, theirs, ours)):
                return None
            known = record.known_difference(Disagreement(form, before, theirs, ours))
            return Mismatch(", ".join(found), as_text(found), known, save)

        return judge

    def by_name(self, arguments: Arguments, keywords: Keywords) -> Call:
        form = self._form or self._settle(arguments, keywords)
        return dict(zip(form.parameters, self._in_order(form, arguments, keywords), strict=True))

    def _adopt(self, form: Form) -> Form:
        self._form, self.tally.form = form, form.entry
        if self._record.trial and self._plan.mode is Mode.SWAP:
            self._configuration_of = self._record.trial.configuration(form.parameters)
        elif form.declaration:
            self._entry_point = form.run
        return form

    def _settle(self, arguments: Arguments, keywords: Keywords) -> Form:
        self._meaning.settle_for([*arguments, *keywords.values()])
        if self._meaning.form:
            return self._adopt(self._meaning.form)
        if not self._meaning.left_because:
            raise DelegatedError("not probed yet")
        if not self.tally.left_alone:
            self.tally.leave_alone(self._meaning.left_because)
        raise DelegatedError("left alone")

    def _in_order(self, form: Form, arguments: Arguments, keywords: Keywords) -> Arguments:
        """A keyword can be FastDeploy's name or ours."""
        values, unused = list(arguments), len(keywords)
        for position in range(len(arguments), len(form.parameters)):
            name = self._meaning.keywords[position]
            if name not in keywords:
                name = form.parameters[position]
            if name in keywords:
                values.append(keywords[name])
                unused -= 1
            elif name in self._record.defaults:
                values.append(self._record.defaults[name])
        if unused or len(values) != len(form.parameters):
            given = f"{len(arguments)} positional arguments and the keywords {sorted(keywords)}"
            raise TypeError(f"{form.op}: expected ({', '.join(self._meaning.keywords)}), got {given}")
        return tuple(values)

    def _require_trial(self, form: Form, values: Arguments) -> None:
        assert self._configuration_of
        try:
            configuration = self._configuration_of(values)
            is_judged = configuration in self._verdicts
        except (AttributeError, IndexError, TypeError):
            return  # Ours refuses the call too, and says why.
        if not is_judged:
            if is_in_graph(values):
                raise DelegatedError("not compared yet")
            call = dict(zip(form.parameters, values, strict=True))
            self._verdicts[configuration] = self._verdict(form, call)
        if verdict := self._verdicts[configuration]:
            raise type(verdict)(*verdict.args)

    def _verdict(self, form: Form, real: Call) -> Exception | None:
        assert self.theirs
        try:
            ruling = TrialRun(self._record, form, self.theirs, self._their_op, self.refusals).ruling(real)
        except SampleRefusedError as refused:
            return refused.refusal.with_traceback(None)
        except Exception as error:
            ruling = Ruling(False, f"the trial raised {error!r}")
        if ruling is None:
            return None
        configuration = _described(real)
        if ruling.case:
            serves = "ours" if ruling.ours_serves else "FastDeploy's"
            self.tally.refereed.append(Refereed(configuration, serves, ruling.case, ruling.detail))
        why = f"{ruling.case}: {ruling.detail}" if ruling.case else ruling.detail
        if ruling.ours_serves:
            log.warning(
                "fastdeploy-ops: our %s takes the configuration (%s): %s.", form.op, configuration, why
            )
            return None
        log.warning(
            "fastdeploy-ops: FastDeploy's %s keeps the configuration (%s): %s.", form.op, configuration, why
        )
        return DelegatedError("failed its trial")

    def _their_op(self, op: str) -> Function:
        meaning = self._plan.meanings[op]
        if not meaning.keywords or not meaning.theirs:
            raise LookupError(f"{op} has an unknown signature")
        return meaning.theirs

    def _save(self, form: Form, call: Call, theirs: Outcome, number: int) -> str:
        if (folder := self._plan.settings.dump_folder) is None:
            return ""
        try:
            return str(dumps.dump(folder, number, form, call, theirs))
        except Exception as error:  # Nothing of ours may disturb the server.
            return f"not saved, {error!r}"


def _described(call: Call) -> str:
    def text(name: str, value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{name} {str(value.dtype).removeprefix('paddle.')} {list(value.shape)}"
        return f"{name} of {len(value)}" if isinstance(value, list) else f"{name}={value!r}"

    return ", ".join(text(name, value) for name, value in call.items() if value is not None)
