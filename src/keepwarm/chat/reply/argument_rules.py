"""Grammar rules for a tool's arguments."""

from keepwarm.chat.reply.lark import Lark, quote
from keepwarm.chat.reply.patterns import fill
from keepwarm.chat.reply.schemas import Schema, types_of
from keepwarm.chat.reply.syntax import Calls, Tagged


def argument_rule(lark: Lark, calls: Calls, schema: Schema) -> str:
    syntax = calls.arguments
    if not isinstance(syntax, Tagged):
        return lark.json({**schema, "type": "object"})
    rules = []
    for key, value in schema.get("properties", {}).items():
        close = quote(syntax.padding + syntax.close + syntax.after)
        if "string" in types_of(value, schema):
            body = lark.terminal(f"{lark.text_without([syntax.close])} {close}")
        else:
            body = f"{lark.json(value)} {close}"
        rule = f"{quote(fill(syntax.open, key=key, type='string') + syntax.padding)} {body}"
        rules.append(rule if key in schema.get("required", ()) else f"({rule})?")
    return " ".join(rules)
