"""What a cache is to be, before any exists: its options, its codecs, its layers and their sizes."""
