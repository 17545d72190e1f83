"""Turns text and chats into tokens, and tokens into text."""
