"""Finding a model: local files, the Hugging Face hub, and conversion to GGUF."""
