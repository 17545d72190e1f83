"""These tests check our forms against what each FastDeploy release registers."""

import unittest

from fastdeploy_ops._library import declarations
from fastdeploy_ops._upstream.form import Form, entry_name
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from fastdeploy_ops._upstream.modules import OPS_MODULE
from fastdeploy_ops._upstream.records import RECORDS

IN_EXTENSION = {op: record for op, record in RECORDS.items() if record.module == OPS_MODULE}


def result_count(form):
    params = form.declaration["params"] if form.declaration else ()
    return len(form.results) + sum(param["returned"] for param in params)


def leaves_out_defaults(entry):
    """Such a form is a release's own call, without the last arguments that it lets a caller leave out."""
    op, _, label = entry.partition("__")
    names = Form.declared(op, label).parameters
    return any(
        names == RECORDS[op].form(served).parameters[:-count]
        for release, served in (RECORDS[op].labels.items() if op in RECORDS else ())
        for count in range(1, manifest(release)[op].defaults + 1)
    )


class TestManifests(unittest.TestCase):
    def test_each_form_takes_and_returns_what_its_release_does(self):
        wrong = []
        for op, record in IN_EXTENSION.items():
            for release, label in record.labels.items():
                theirs, form = manifest(release)[op], record.form(label)
                counts = len(form.parameters), result_count(form)
                if counts != (len(theirs.parameters), theirs.results):
                    wrong.append((release, form.entry, counts, (len(theirs.parameters), theirs.results)))
        self.assertEqual(wrong, [])

    def test_a_name_that_both_use_is_in_the_same_position(self):
        moved = [
            (release, op, name)
            for op, record in IN_EXTENSION.items()
            for release, label in record.labels.items()
            for position, name in enumerate(record.form(label).parameters)
            if name in (names := manifest(release)[op].parameters) and names.index(name) != position
        ]
        self.assertEqual(moved, [])

    def test_each_argument_that_a_release_lets_a_call_leave_out_has_a_default(self):
        for op, record in IN_EXTENSION.items():
            for release, label in record.labels.items():
                optional = record.form(label).parameters[::-1][: manifest(release)[op].defaults]
                self.assertLessEqual(set(optional), record.defaults.keys(), (release, op))

    def test_each_declared_form_of_their_ops_is_some_releases(self):
        theirs = {op for release in RELEASES for op in manifest(release)}
        served = {entry_name(op, label) for op in RECORDS for label in RECORDS[op].labels.values()}
        declared = {
            entry for entry, form in declarations().items() if form["name"] in theirs or "__" in entry
        }
        self.assertEqual({entry for entry in declared - served if not leaves_out_defaults(entry)}, set())

    def test_each_record_is_of_an_op_that_a_release_has(self):
        self.assertEqual([op for op, record in IN_EXTENSION.items() if not record.labels], [])
