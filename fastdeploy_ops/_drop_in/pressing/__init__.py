"""A press compresses each prompt in the worker, and the scheduler takes the freed blocks back."""
