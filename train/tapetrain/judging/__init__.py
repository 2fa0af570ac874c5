"""What is measured of the trained model: its scorecard beside the baselines, its quantiles, its columns."""
