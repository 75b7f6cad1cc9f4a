"""Uploading a head to the Hugging Face Hub, with its model card and without the user's private text."""
