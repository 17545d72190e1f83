"""Compiling the op library against the installed Paddle, and keeping the result."""
