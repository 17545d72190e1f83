import unittest
from importlib.util import find_spec

if not all(map(find_spec, ("huggingface_hub", "jinja2", "safetensors", "transformers"))):
    raise unittest.SkipTest("needs the extra `engine`")
