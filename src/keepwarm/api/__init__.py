"""HTTP: one thin translation per protocol."""
