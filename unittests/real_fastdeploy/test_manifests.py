"""These tests check the stored manifests against the checkouts' sources."""

from fastdeploy_ops._upstream.manifest import manifest
from unittests.real_fastdeploy.checkouts import CheckoutCase, signatures_in


class TestManifest(CheckoutCase):
    def test_it_equals_what_the_checkout_registers(self):
        stored, found = manifest(self.checkout.release), signatures_in(self.checkout.folder)
        self.assertEqual([op for op in sorted(stored | found) if stored.get(op) != found.get(op)], [])
