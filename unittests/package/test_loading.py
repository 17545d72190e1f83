"""Other tests load every family early, and so would not notice a call that counts on that."""

import re
import unittest

from fastdeploy_ops._library import families_of_ops
from unittests.support.processes import ROOT


class TestLoading(unittest.TestCase):
    def test_no_op_of_a_family_is_taken_from_the_bare_core(self):
        taken = {
            name
            for path in (ROOT / "fastdeploy_ops").rglob("*.py")
            for name in re.findall(r"\blibrary\(\)\.(\w+)", path.read_text())
        }
        self.assertIn("upload", taken)
        self.assertEqual(taken & set(families_of_ops()), set(), "Call library_with(op) for these.")
