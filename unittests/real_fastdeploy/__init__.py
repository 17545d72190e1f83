"""Tests against FastDeploy itself. They run for each checkout that FASTDEPLOY_SOURCE names."""
