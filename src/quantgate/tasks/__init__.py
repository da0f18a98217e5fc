"""One file a task: its prompts, its rows and its scorer."""
