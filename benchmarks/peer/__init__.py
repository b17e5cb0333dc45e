"""keepwarm against llama-server, on the same model, threads and engine commit."""
