"""OpenAI's files and batches. This is the one place where prompts and answers are stored."""
