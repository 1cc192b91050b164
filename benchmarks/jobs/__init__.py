"""One module for each family of jobs. Every module here is imported, and registers its own."""
