"""Linear layers and embeddings whose weights stay packed in 4 or 8 bits."""
