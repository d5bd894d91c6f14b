"""How each part of the state is saved and taken back."""
