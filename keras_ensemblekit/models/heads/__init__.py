"""Linear probes: heads on embeddings that are fitted in closed form, without epochs."""
