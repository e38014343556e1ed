"""The transformers adapter: a DynamicCache whose layers are stores."""
