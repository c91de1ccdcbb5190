"""The constructions, as circuits. A file for each family of tasks."""
