"""`launcher report`: one HTML page with no script, which needs nothing beside it."""
