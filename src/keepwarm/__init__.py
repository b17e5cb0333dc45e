"""A server for local LLMs that never evaluates a prompt token twice."""
