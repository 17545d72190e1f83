"""These tests check the stored manifests against the checkouts' sources."""

from fastdeploy_ops._upstream import methods
from fastdeploy_ops._upstream.manifest import manifest
from unittests.real_fastdeploy.checkouts import CheckoutCase, signatures_in


class TestManifest(CheckoutCase):
    def test_it_equals_what_the_checkout_registers(self):
        stored, found = manifest(self.checkout.release), signatures_in(self.checkout.folder)
        self.assertEqual([op for op in sorted(stored | found) if stored.get(op) != found.get(op)], [])


class TestMethods(CheckoutCase):
    releases = methods.RELEASES

    def test_they_use_only_the_stored_names(self):
        found, stored = methods.extract_names([self.checkout.folder]), methods.known_names()
        self.assertEqual([method for method, names in found.items() if set(names) - set(stored[method])], [])
