"""FastDeploy's tests of the ops that we have run from the checkout, on our ops."""

import ast
import fnmatch
import json

from fastdeploy_ops._upstream.manifest import manifest
from fastdeploy_ops._upstream.records import RECORDS
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.expected_failures import TOO_LARGE, TOO_LARGE_TESTS, expected_failures
from unittests.real_fastdeploy.sandbox import last_words, new_folder, run_in_sandbox


def ops_in(path, release):
    """Return the release's ops that a test file imports, or takes from a module, or is named after."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = {node.name for node in nodes if isinstance(node, ast.alias)}
    names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return (names | {path.stem.removeprefix("test_")}) & manifest(release).keys()


class TestTheirOpTests(CheckoutCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        release, folder = cls.checkout.release, new_folder(f"{cls.checkout.release}-their_tests")
        paths = sorted((cls.checkout.folder / "tests/operators").rglob("test_*.py"))
        paths = [path for path in paths if path.name not in TOO_LARGE]
        ours = {op for op, record in RECORDS.items() if release in record.labels}
        cls.files = [path for path in paths if set() < ops_in(path, release) <= ours]
        options = (
            "--noconftest",
            "--import-mode=importlib",
            "--continue-on-collection-errors",
            "--durations=9",
            "-k",
            f"not {TOO_LARGE_TESTS}",
        )
        plugins = "-p", "no:cacheprovider", "-p", "unittests.real_fastdeploy.their_tests_plugin"
        words = (
            "-m",
            "fastdeploy_ops",
            "run",
            "-m",
            "pytest",
            "-c",
            "/dev/null",
            "--rootdir",
            cls.checkout.folder,
        )
        run_in_sandbox(cls.checkout, folder, (*words, "-q", "--tb=short", *options, *plugins, *cls.files), {})
        assert (folder / "outcomes.json").exists(), last_words(folder)
        cls.outcomes = json.loads((folder / "outcomes.json").read_text())
        cls.expected = expected_failures(release)

    def test_all_pass_but_the_expected_failures(self):
        failed = {test: outcome for test, outcome in self.outcomes.items() if outcome != "passed"}
        expected = {test for pattern in self.expected for test in fnmatch.filter(failed, pattern)}
        print(
            f"{self.checkout.release}: {len(self.outcomes) - len(failed)} passed in {len(self.files)} files"
        )
        self.assertEqual({test: failed[test] for test in failed.keys() - expected}, {})
        self.assertEqual(
            {test.partition("::")[0] for test in self.outcomes}, {path.name for path in self.files}
        )
        self.assertGreater(len(self.outcomes) - len(failed), 50)

    def test_each_expected_failure_fails_for_its_reason(self):
        for pattern, failure in self.expected.items():
            outcomes = {test: self.outcomes[test] for test in fnmatch.filter(self.outcomes, pattern)}
            self.assertTrue(outcomes, f"no test is {pattern}")
            for test, outcome in outcomes.items():
                self.assertRegex(outcome, f"^(failed|skipped): .*{failure.error}", test)
