"""One file for each task: its keys, prompts, grader and output layout."""
