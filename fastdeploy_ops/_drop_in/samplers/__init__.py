"""Our `forward_cuda` for FastDeploy's `Sampler` and `SpeculativeSampler`."""
