"""The default encoder: a weighted sum of the embeddings of a row's terms or numeric features."""
