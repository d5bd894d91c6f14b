"""The `language-model` recipe."""
