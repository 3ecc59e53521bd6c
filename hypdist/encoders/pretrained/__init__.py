"""Transformers for texts and images, from the Hugging Face Hub or a folder."""
