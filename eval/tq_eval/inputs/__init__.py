"""What a command is given: flags, users' files, public data, generated text and the paper's figures."""
