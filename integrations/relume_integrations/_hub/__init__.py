"""How the Hugging Face Hub holds the models of transformers, by that library's own tables."""
