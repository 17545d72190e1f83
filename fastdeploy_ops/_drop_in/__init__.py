"""Putting our ops in the place of FastDeploy's."""
