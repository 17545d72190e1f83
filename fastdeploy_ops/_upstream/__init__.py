"""This package describes FastDeploy: a manifest for each release, and a record for each op that we serve."""
