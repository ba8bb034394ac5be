"""Each module measures on a simulated host and prints its figures as ratios from one run."""
