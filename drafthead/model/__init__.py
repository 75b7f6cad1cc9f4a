"""The frozen target model: how it is found and loaded, its two backends, the KV cache and the draft tree."""
