"""The drift check: how far a variant's token distributions are from its reference's."""
