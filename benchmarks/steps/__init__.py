"""This package replays the calls that the real FastDeploy makes in a step, with and without the swap."""
