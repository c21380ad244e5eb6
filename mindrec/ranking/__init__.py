"""What decides among the retrieved items: the terms of a score, the rules, and diversity."""
