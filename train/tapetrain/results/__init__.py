"""What a job leaves behind, and using it."""
