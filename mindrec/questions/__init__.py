"""Questions to an engine other than its lists, in integer codes."""
