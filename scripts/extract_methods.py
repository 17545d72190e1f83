"""Write the names that the methods of FastDeploy's layers and scheduler use, by which we recognise them."""

import argparse
import json
from pathlib import Path

from fastdeploy_ops._upstream.methods import NAMES_FILE, RELEASES, extract_names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs=len(RELEASES), type=Path, help=f"of {' and '.join(RELEASES)}")
    names = extract_names(parser.parse_args().checkouts)
    lines = (f'"{method}": {json.dumps(used)}' for method, used in names.items())
    NAMES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
