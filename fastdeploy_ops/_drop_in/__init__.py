"""This package puts our ops and samplers in FastDeploy: swapped in, as a shadow, or standalone."""
