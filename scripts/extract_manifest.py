"""Write the manifest of a FastDeploy release: the names, parameters and result counts of its CUDA ops."""

import argparse
import json
from pathlib import Path

from fastdeploy_ops._upstream.extraction import extract_manifest
from fastdeploy_ops._upstream.manifest import MANIFESTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="such as 2.6")
    parser.add_argument("checkout", type=Path, help="FastDeploy's source at that release. It is only read")
    options = parser.parse_args()
    # An op takes one line, so that a comparison of two releases lists the ops that changed.
    lines = (f'"{op}": {json.dumps(entry)}' for op, entry in extract_manifest(options.checkout).items())
    (MANIFESTS / f"{options.release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
