"""All that the core needs of transformers beyond its documented classes. Each part is looked up when it is used."""
