"""The needle evaluation: its prompts, its presses, its stored rows and its report."""
