"""This module finds the FastDeploy checkouts to test against, and makes a test class for each."""

import functools
import os
import sys
import unittest
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_ops._upstream.extraction import extract_manifest
from fastdeploy_ops._upstream.manifest import RELEASES, Signature, closest_release

SOURCE = "FASTDEPLOY_SOURCE"


@dataclass(frozen=True)
class Checkout:
    release: str
    folder: Path


def _is_checkout(folder):
    return (folder / "custom_ops/gpu_ops").is_dir() and (folder / "fastdeploy").is_dir()


@functools.cache
def signatures_in(folder):
    return {op: Signature(**entry) for op, entry in extract_manifest(folder).items()}


@functools.cache
def checkouts():
    """Return the checkouts by release. Each entry of the variable is a checkout, or a folder of them."""
    found = {}
    for entry in filter(None, os.environ.get(SOURCE, "").split(os.pathsep)):
        given = Path(entry).expanduser().resolve()
        folders = [given] if _is_checkout(given) else sorted(filter(_is_checkout, given.glob("*")))
        if not folders:
            raise ValueError(f"{SOURCE}: expected a FastDeploy checkout or a folder of them, got {entry}")
        for folder in folders:
            release = closest_release({op: shown.visible for op, shown in signatures_in(folder).items()})
            if found.setdefault(release, Checkout(release, folder)).folder != folder:
                both = f"{found[release].folder} and {folder}"
                raise ValueError(f"{SOURCE}: expected one checkout of {release}, got {both}")
    return dict(sorted(found.items()))


class CheckoutCase(unittest.TestCase):
    """A subclass named Test* is replaced by one such as Test*_2_6 for each checkout of its `releases`."""

    __test__ = False
    releases = RELEASES
    checkout = None

    def __init_subclass__(cls):
        super().__init_subclass__()
        if not cls.__name__.startswith("Test") or "checkout" in vars(cls):
            return
        chosen = [checkout for release, checkout in checkouts().items() if release in cls.releases]
        for checkout in chosen:
            name = f"{cls.__name__}_{checkout.release.replace('.', '_')}"
            members = {"checkout": checkout, "__test__": True, "__module__": cls.__module__}
            setattr(sys.modules[cls.__module__], name, type(name, (cls,), members))
        cls.__test__ = not chosen

    @classmethod
    def setUpClass(cls):
        if cls.checkout is None:
            raise unittest.SkipTest(f"{SOURCE} names no checkout of FastDeploy {', '.join(cls.releases)}")
