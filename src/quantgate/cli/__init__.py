"""The `quantgate` command, one file for each subcommand."""
