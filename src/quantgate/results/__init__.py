"""The files that quantgate stores and reads back."""
