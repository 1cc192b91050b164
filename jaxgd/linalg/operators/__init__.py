"""Linear algebra on a matrix that is known only by its products with vectors."""
