"""From prompts to packed training sequences."""
