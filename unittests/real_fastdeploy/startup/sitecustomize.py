"""Python runs this in each of a test server's processes. It acts when FastDeploy looks for its extension."""

import os
import sys
from importlib.machinery import ModuleSpec

EXTENSION = "fastdeploy.model_executor.ops.gpu.fastdeploy_ops"


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != EXTENSION:
            return None
        sys.meta_path.remove(self)
        from unittests.real_fastdeploy.observer import observe

        observe(os.environ["FASTDEPLOY_OPS_TEST_FOLDER"], "FASTDEPLOY_OPS_TEST_RECORD" in os.environ)
        return ModuleSpec(name, self) if "FASTDEPLOY_OPS_TEST_EXTENSION" in os.environ else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        from unittests.drop_in.fake.extension import extension_of

        vars(module).update(extension_of(os.environ["FASTDEPLOY_OPS_TEST_EXTENSION"]))


if "FASTDEPLOY_OPS_TEST_FOLDER" in os.environ:
    sys.meta_path.insert(0, Finder())
