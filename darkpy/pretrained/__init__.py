"""Published models by name: where their files come from, and how they get into the cache."""
