"""These tests run against FastDeploy itself, for each checkout that FASTDEPLOY_SOURCE names."""
