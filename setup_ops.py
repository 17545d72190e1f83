"""Build the whole op library ahead of time, for the installed Paddle.

The architectures are those in FD_BUILDING_ARCS, such as "[80, 90]", and those of the local GPUs.
The last line of output is the library's path, which FASTDEPLOY_OPS_LIBRARY can name on other hosts.
"""

import argparse
import shutil
import sys
from pathlib import Path

from fastdeploy_ops import BuildError
from fastdeploy_ops._build.cache import CachedBuild
from fastdeploy_ops._build.environment import absolute_path
from fastdeploy_ops._build.target import find_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", metavar="FOLDER", help="also copy the library there")
    parser.add_argument(
        "--cuda", action="store_true", help="compile the CUDA code even against CPU-only Paddle, as a check"
    )
    options = parser.parse_args()

    target = find_target(force_cuda=options.cuda)
    library = CachedBuild(target).whole()
    if options.output:
        folder = absolute_path("--output", options.output)
        folder.mkdir(parents=True, exist_ok=True)
        copy = folder / library.name
        copy.unlink(missing_ok=True)  # A running server may have the old file mapped.
        library = Path(shutil.copy(library, copy))
    print(f"Built for {target}:", file=sys.stderr)
    print(library)


if __name__ == "__main__":
    try:
        main()
    except (BuildError, OSError) as error:
        sys.exit(str(error))
