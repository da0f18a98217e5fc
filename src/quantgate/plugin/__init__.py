"""The pytest plugin. pytest loads `hooks`, which imports the rest only when it is needed."""
