"""This package holds the needle evaluation's prompts, presses, stored rows and report."""
