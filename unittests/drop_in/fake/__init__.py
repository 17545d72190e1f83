"""This package fakes FastDeploy's compiled extension, and the few modules whose functions we replace.

Each op's name, parameters and number of results come from the release's manifest, and its behaviour from
the tests' NumPy references. It serves no request: unittests/real_fastdeploy does that.
"""
