"""Articles, and a search table that follows them."""
