"""The pages of `serve --console`. They read forms, call what the API calls, and render results."""
