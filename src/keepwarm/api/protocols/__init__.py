"""One translation per protocol: a body that prepares a request, and a writer that spells the reply."""
