"""These tests run the swap and shadow mode in the real FastDeploy, with the fake as its extension."""

from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP
from unittests.real_fastdeploy import models
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.servers import MTP, Server

SERVER = Server("extension", models.PREDICTABLE_ERNIE, "short stop_strings chunks drafts", MTP.options)
ON_TRIAL = "append_attention", "moe_expert_dispatch", "moe_expert_ffn", "moe_expert_reduce"
OTHERS = PLAN_OP, "rebuild_padding", "draft_model_update", "eagle_get_hidden_states", "SpeculativeSampler"


class ExtensionCase(CheckoutCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        variables = {"FASTDEPLOY_OPS": cls.mode, "FASTDEPLOY_OPS_TEST_EXTENSION": cls.checkout.release}
        cls.served = SERVER.start(cls.checkout, **variables)

    def entries(self):
        return [item for process in self.served.processes() for item in process["ops"].items()]

    def test_the_numpy_model_accepts_every_token(self):
        for scenario in self.served.plan["scenarios"]:
            self.assertEqual(SERVER.faults(self.served, scenario), [], scenario)

    def test_the_extension_shows_its_release(self):
        found = {(process["mode"], process["release"]) for process in self.served.processes()}
        self.assertEqual(found, {(self.mode, self.checkout.release)})


class TestSwap(ExtensionCase):
    releases, mode = ("2.3", "2.6"), "swap"

    def test_ours_pass_their_probes_and_trials_and_serve(self):
        self.assertEqual([op for op in (*ON_TRIAL, *OTHERS) if not self.served.total(op)], [])
        for op, entry in self.entries():
            self.assertEqual(
                (entry["passed_back"], entry["delegated"].get("failed its trial")), (0, None), op
            )
            self.assertNotRegex(entry["left_alone"], "probe|signature|release", op)


class TestShadow(ExtensionCase):
    releases, mode = ("2.6",), "shadow"

    def test_no_call_differs(self):
        self.assertEqual([op for op in (*ON_TRIAL, *OTHERS) if self.served.total(op, "calls") < 10], [])
        self.assertEqual({op: entry["kinds"] for op, entry in self.entries() if entry["mismatches"]}, {})
