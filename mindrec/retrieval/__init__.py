"""Finding the best items for interest vectors."""
