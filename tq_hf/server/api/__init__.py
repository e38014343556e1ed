"""OpenAI's API: from a request's body to a job for the model, and from its tokens to a reply."""
