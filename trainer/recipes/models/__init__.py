"""The networks of the recipes, in plain torch."""
