"""All that the engine knows of presses. It uses only their public hooks."""
