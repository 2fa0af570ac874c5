"""Built-in models, loading a user's, and fitting either to the data."""
