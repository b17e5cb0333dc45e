"""One translation per protocol: a body that becomes a job, and a writer that spells the reply."""
