class BuildError(RuntimeError):
    """The op library could not be built or loaded. The message says what to do."""
