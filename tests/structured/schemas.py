"""Twenty varied schemas, each with a request that suits it."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, low=1, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
WORD = TEXT | {"minLength": 2, "maxLength": 12}
NODE = {"$ref": "#/$defs/node"}

SCHEMAS = {
    "a person": record(name=TEXT, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "a sentiment": {"enum": ["good", "bad", "龘", None, 3]},
    "three colours": array(WORD, 3, 3),
    "a date and an id": record(day=TEXT | {"format": "date"}, id=TEXT | {"format": "uuid"}),
    "a small tree": {"$defs": {"node": record(value=INTEGER, children=array(NODE, 0, 2))}} | NODE,
    "a product code": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "a probability": NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "a price in cents": record(cents=INTEGER | {"multipleOf": 5, "minimum": 5, "maximum": 995}),
    "a name, a count and a flag": {
        "type": "array",
        "prefixItems": [WORD, INTEGER, {"type": "boolean"}],
        "items": False,
        "minItems": 3,
    },
    "a pet": {
        "oneOf": [
            record(kind={"const": "cat"}, lives=INTEGER),
            record(kind={"const": "dog"}, breed=WORD),
        ]
    },
    "an optional nickname": record(nickname={"type": ["string", "null"]}),
    "scores by player": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 3},
    "a city": record(name=WORD, place=record(latitude=NUMBER, longitude=NUMBER)),
    "an order": record(lines=array(record(item=WORD, count=INTEGER)), paid={"type": "boolean"}),
    "a book": record(title=TEXT, year=INTEGER, isbn=TEXT) | {"required": ["title"]},
    "an id": {"anyOf": [INTEGER, WORD, array(INTEGER)]},
    "a square": {"allOf": [record(side=INTEGER), {"properties": {"side": {"minimum": 10}}}]},
    "a matrix": array(array(INTEGER | {"minimum": -9, "maximum": 9}, 2, 2), 2, 2),
    "some settings": {
        "type": "object",
        "patternProperties": {"^x_[a-z]{1,5}$": {"type": "boolean"}},
        "additionalProperties": False,
    },
    "a greeting": {"type": "object", "properties": {'"é"\n': TEXT}, "required": ['"é"\n']},
}
