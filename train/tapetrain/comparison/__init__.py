"""`compare`: runs side by side, by their own metrics or by their scores on the same data."""
