"""A draft guesses the next tokens on the device. Whatever it gets wrong costs time, and changes no output."""
