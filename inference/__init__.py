"""The decoder: draft a tree, verify it in one pass, commit the accepted path."""
