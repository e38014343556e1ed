"""`tq-serve`. Only this folder uses the private parts of `transformers serve`."""
