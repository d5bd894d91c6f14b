"""From a picture's file to its pixels or its classes."""
