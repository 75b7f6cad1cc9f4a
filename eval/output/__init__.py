"""Turn results into documents, and render documents in the terminal, as Markdown, as CSV and as HTML."""
