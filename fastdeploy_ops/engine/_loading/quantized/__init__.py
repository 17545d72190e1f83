"""Reads checkpoints that were quantised before they were published. Start at `methods.py`."""
