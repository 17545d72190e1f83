"""kvpress's pipeline, on top of the core: questions about a context that is computed once."""
