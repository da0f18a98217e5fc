"""The accuracy check: a variant's task scores, paired item by item with its reference's."""
