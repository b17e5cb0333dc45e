"""Conversations to prompts, and generated text to reply events."""
