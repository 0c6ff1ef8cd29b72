"""From text to batches: sources, splits, tokenizers and the token cache."""
