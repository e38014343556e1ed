"""Long answers to prompts that were read over the compressed cache."""
