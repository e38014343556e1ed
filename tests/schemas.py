"""Varied JSON schemas whose values are short, so that even a random model ends them."""

LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "string", "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["low", "high", 'a "quote"', "né", 7]},
    {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/place"}]},
]
PLACE = {
    "type": "object",
    "properties": {"port": {"const": "Oslo"}},
    "required": ["port"],
    "additionalProperties": False,
}


def random_schema(chance):
    def value(depth):
        kind = chance.randrange(4) if depth < 2 else 3
        if kind == 0:
            return {"type": "array", "items": value(depth + 1), "minItems": 1, "maxItems": 3}
        return record(depth + 1) if kind == 1 else chance.choice(LEAVES)

    def record(depth):
        names = chance.sample(["name", "tide", "größe", "a b", "count"], chance.randint(1, 3))
        return {"type": "object", "properties": {name: value(depth) for name in names}, "required": names[:2]}

    return record(0) | {"$defs": {"place": PLACE}}
