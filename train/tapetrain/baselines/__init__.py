"""The baselines that a user would try first. A job scores them beside any model."""
