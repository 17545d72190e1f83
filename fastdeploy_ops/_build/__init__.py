"""This package compiles the op library against the installed Paddle, and caches the result."""
