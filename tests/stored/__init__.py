"""What each release stored, in a folder named after it. Those files are never written again."""
