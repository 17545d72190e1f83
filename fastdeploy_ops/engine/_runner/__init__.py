"""Runs the scheduler's plans on a device. It needs nothing else, so another rank could run the same."""
