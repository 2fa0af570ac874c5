"""The holdout: which training examples become validation data, so that the two splits share nothing."""
