"""Files and frames to events, splits and integer sequences."""
