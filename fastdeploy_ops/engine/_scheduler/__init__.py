"""Plans each step from tokens and blocks. It holds no tensor, and knows nothing of text or presses."""
