"""The recommender and the baselines: raw ids and frames outside, codes inside."""
