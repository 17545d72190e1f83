"""This package holds our `forward_cuda` for FastDeploy's `Sampler` and `SpeculativeSampler`."""
