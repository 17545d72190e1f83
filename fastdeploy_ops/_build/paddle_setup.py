"""A build copies this file as setup.py beside settings.json and stamp.cc, and runs it there."""

import json
from pathlib import Path

from paddle.utils import cpp_extension

if __name__ == "__main__":
    settings = json.loads(Path("settings.json").read_bytes())
    describe = cpp_extension.CUDAExtension if settings["has_cuda"] else cpp_extension.CppExtension
    # The objects come before Paddle's libraries, which the linker keeps only for symbols already used.
    extension = describe(["stamp.cc"], extra_link_args=[*settings["objects"], *settings["link_flags"]])
    cpp_extension.setup(name=settings["name"], ext_modules=extension)
