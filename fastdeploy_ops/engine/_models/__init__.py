"""One transformer, and what each family of checkpoints sets in it."""
