"""Results as a document, and that document in a terminal, in Markdown, as CSV and as a page."""
