"""The only importer of llama_cpp: model, vocabulary, sequences, state and samplers."""
