"""Says how a description breaks a program that was written against an earlier one.

What a program sends may only widen. What it receives may gain fields and choices, and must keep the rest.
"""

import math

ANY = "any"
BOUNDS = {  # The keywords of each, and which way is narrower.
    ("minimum", "exclusiveMinimum"): 1,
    ("maximum", "exclusiveMaximum"): -1,
    ("minLength",): 1,
    ("maxLength",): -1,
    ("minItems",): 1,
    ("maxItems",): -1,
    ("minProperties",): 1,
    ("maxProperties",): -1,
}
RULES = (
    "pattern",
    "format",
    "multipleOf",
    "uniqueItems",
    "propertyNames",
    "not",
)  # These may only be lifted.
FIXED = ("default", "x-async", "x-style", "x-unit", "x-variable")


def changes(old, new, where):
    """Where a JSON value has vanished or changed. A mapping may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from (
                changes(value, new[key], f"{where}.{key}") if key in new else [f"{where}.{key} is gone"]
            )
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, f"{where}.{index}")
    elif isinstance(old, float) and isinstance(new, float) and math.isclose(old, new, abs_tol=1e-12):
        return  # Postgres adds rows up in any order.
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{where} was {old!r:.200} and is {new!r:.200}"


def surface_breaks(old, new):
    """Of two results of `surface()`."""
    schemas = Schemas()
    for kind, names in old["names"].items():
        yield from (f"The {kind} {name} is gone" for name in names if name not in new["names"][kind])
    yield from changes(old["migrations"], new["migrations"], "migration")
    for section in ("calls", "run file"):
        yield from schemas.compare_each(old[section], new[section], "", sent=True)
    for name, before in old["python"].items():
        where = f"rollouts.{name}"
        if not (after := new["python"].get(name)):
            yield f"{where} is gone"
            continue
        yield from (
            f"{where} is no longer a {base}" for base in before["bases"] if base not in after["bases"]
        )
        yield from (
            f"{where}.{each} is newly abstract"
            for each in after["abstract"]
            if each not in before["abstract"]
        )
        yield from schemas.compare_each(before["calls"], after["calls"], f"{where}.", sent=True)
        yield from schemas.compare_each(before["values"], after["values"], f"{where}.", sent=False)


def api_breaks(old, new):
    """Of two OpenAPI documents."""
    schemas = Schemas(old["components"]["schemas"], new["components"]["schemas"])
    operations = [
        (path, method, each) for path, item in old["paths"].items() for method, each in item.items()
    ]
    schemas.note_requests([each.get("requestBody") for _, _, each in operations])
    # Generated clients name their classes after these.
    yield from (f"The schema {name} is gone" for name in schemas.old if name not in schemas.new)
    for path, method, before in operations:
        where = f"{method.upper()} {path}"
        if after := new["paths"].get(path, {}).get(method):
            yield from _operation_breaks(before, after, where, schemas)
        else:
            yield f"{where} is gone"
    # No route refers to some, such as EnvironmentSpec.
    for name in schemas.old.keys() & schemas.new.keys() - {name for name, _, _ in schemas.compared}:
        yield from schemas.compare({"$ref": name}, {"$ref": name}, name, sent=True)


def _operation_breaks(old, new, where, schemas):
    yield from changes({key: old[key] for key in ("operationId", "tags")}, new, where)
    for scheme in old.get("security", [{}]):
        if scheme not in new.get("security", [{}]):
            yield f"{where} no longer admits {', '.join(scheme) or 'everyone'}"
    yield from schemas.compare(_parameters(old), _parameters(new), where, sent=True)
    before, after = old.get("requestBody", {}), new.get("requestBody", {})
    if after.get("required") and not before.get("required"):
        yield f"{where} newly requires a body"
    yield from schemas.compare_each(_bodies(before), _bodies(after), f"{where} taking ", sent=True)
    for status, response in old["responses"].items():
        answer, there = new["responses"].get(status), f"{where} answering {status}"
        if answer is None:
            yield f"{there} is gone"
        else:
            yield from schemas.compare_each(_bodies(response), _bodies(answer), f"{there} ", sent=False)


def _parameters(operation):
    named = {f"{each['name']} in {each['in']}": each for each in operation.get("parameters", [])}
    return {
        "type": "object",
        "properties": {
            name: each["schema"] | {"x-style": [each.get("style"), each.get("explode")]}
            for name, each in named.items()
        },
        "required": [name for name, each in named.items() if each.get("required")],
    }


def _bodies(message):
    return {
        name: each.get("schema", {})
        for key in ("content", "headers")
        for name, each in message.get(key, {}).items()
    }


class Schemas:
    """Compares JSON schemas. `sent` is true of what a program sends, and false of what it receives."""

    def __init__(self, old=None, new=None):
        self.old, self.new = old or {}, new or {}
        self.requested, self.compared = set(), {}

    def note_requests(self, node):
        """Answers repeat the settings that were sent, so those may widen wherever they appear."""
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            if (name := _name(node)) not in self.requested:
                self.requested.add(name)
                self.note_requests(self.old[name])
        elif isinstance(node, dict | list):
            for each in node.values() if isinstance(node, dict) else node:
                self.note_requests(each)

    def compare_each(self, old, new, prefix, sent):
        for name, schema in old.items():
            where = prefix + name
            yield from self.compare(schema, new[name], where, sent) if name in new else [f"{where} is gone"]

    def compare(self, old, new, where, sent):
        yield from changes(_fixed(old), _fixed(new), where)
        before, after = _alternatives(old, self.old), _alternatives(new, self.new)
        for each in before:
            named = [other for other in after if other["name"] and other["name"] == each["name"]]
            if rivals := named or [other for other in after if _covers(other["type"], each["type"])]:
                yield from min((self._compare_one(each, other, where, sent) for other in rivals), key=len)
            elif sent:
                yield f"{where} no longer takes {each['type']}"
        if not sent:
            for other in after:
                if not any(_covers(each["type"], other["type"]) for each in before):
                    yield f"{where} may be {other['type']}"

    def _compare_one(self, old, new, where, sent):
        sent = sent or old["name"] in self.requested
        if not (old["name"] and new["name"]):
            return list(self._breaks(old, new, where, sent))
        if (key := (old["name"], new["name"], sent)) not in self.compared:
            self.compared[key] = []  # For a schema that refers to itself.
            self.compared[key] = list(self._breaks(old, new, old["name"], sent))
        return self.compared[key]

    def _breaks(self, old, new, where, sent):
        if new["type"] == ANY and old["type"] != ANY and "enum" not in new:
            return
        if "enum" in new and "enum" in old:
            yield from (f"{where} has lost {each!r}" for each in old["enum"] if each not in new["enum"])
        yield from self.compare_each(old.get("properties", {}), new.get("properties", {}), f"{where}.", sent)
        yield from self.compare_each(_contents(old), _contents(new), f"{where}.", sent)
        was, required = set(old.get("required", [])), set(new.get("required", []))
        if not sent:
            kept = new.get("properties", {}).keys()
            yield from (f"{where}.{name} may be missing" for name in sorted((was - required) & kept))
            if old.get("format") not in (None, new.get("format")) and old["type"] == "string":
                yield f"{where} is no longer a {old['format']}"
            return
        yield from (f"{where}.{name} is newly required" for name in sorted(required - was))
        if "enum" in new and "enum" not in old:
            yield f"{where} takes only {new['enum']}"
        if new.get("additionalProperties") is False and old.get("additionalProperties") is not False:
            yield f"{where} refuses other keys"
        order = old.get("x-order", [])
        if new.get("x-order", [])[: len(order)] != order:
            yield f"{where} no longer begins with {', '.join(order)}"
        for keywords, sign in BOUNDS.items():
            if _tightness(new, keywords, sign) > _tightness(old, keywords, sign):
                yield f"{where} has a tighter {keywords[0]}"
        yield from (
            f"{where} has a new {rule}" for rule in RULES if new.get(rule) not in (None, old.get(rule))
        )


def _name(reference):
    return reference["$ref"].rpartition("/")[2]


def _fixed(schema):
    tag = {"discriminator": schema["discriminator"]["propertyName"]} if "discriminator" in schema else {}
    return tag | {key: schema[key] for key in FIXED if key in schema}


def _alternatives(schema, components, name=None):
    """The members of a union, each with one type, and with its component's name if it is one."""
    if "$ref" in schema:
        return _alternatives(components[_name(schema)], components, _name(schema))
    for keyword in ("anyOf", "oneOf", "allOf"):  # The last only ever wraps one reference.
        if keyword in schema:
            shared = {key: value for key, value in schema.items() if key != keyword}
            return [each for member in schema[keyword] for each in _alternatives(shared | member, components)]
    types = schema.get("type", ANY)
    only = {"enum": [schema["const"]]} if "const" in schema else {}
    return [
        schema | only | {"type": each, "name": name}
        for each in ([types] if isinstance(types, str) else types)
    ]


def _covers(wide, narrow):
    return wide in (narrow, ANY) or (wide, narrow) == ("number", "integer")


def _contents(schema):
    """The schemas of a collection's members. One that is left out allows anything."""
    others = schema.get("additionalProperties")
    found = {str(index): each for index, each in enumerate(schema.get("prefixItems", []))}
    found |= {"items": schema.get("items", {})} if schema["type"] == "array" else {}
    return found | (
        {"values": others if isinstance(others, dict) else {}} if schema["type"] == "object" else {}
    )


def _tightness(schema, keywords, sign):
    bounds = [(sign * schema[each], each.startswith("exclusive")) for each in keywords if each in schema]
    return max(bounds, default=(-math.inf, False))
