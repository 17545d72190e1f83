"""This package serves the products and whole layers of a model that FastDeploy has loaded."""
