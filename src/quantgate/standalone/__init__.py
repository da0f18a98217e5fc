"""`quantgate check`: whether builds are sound, with nothing recorded first."""
