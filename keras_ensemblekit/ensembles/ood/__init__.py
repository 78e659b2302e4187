"""Out-of-distribution (OOD) detection from the embeddings of one network."""
