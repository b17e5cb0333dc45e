"""Trace replay over the server's own cache, with sizes in place of state."""
