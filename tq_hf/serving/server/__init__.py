"""`transformers serve`, mended where OpenAI's clients need it. Only this folder uses that server's private parts."""
