"""What every other package uses: errors, safe file writes, hashes, progress, and process and rank coordination."""
