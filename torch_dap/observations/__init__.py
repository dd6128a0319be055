"""What runs saw on each source line, left in the user's cache folder for the language server."""
