"""What a retry gets for a payment that a probe found, if the probe has an `answer`."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from proxy.bodies.json_paths import member
from proxy.messages import Response
from proxy.rules.probe import ANSWER_PLACEHOLDER, ITEM, Answer
from proxy.templates import CannotFill, encode_json, fill_body, fill_headers, fill_json, names_in


def answer_for(answer: Answer, item: Response, known: Mapping[str, str]) -> Response:
    """`known` holds the record's key, attempt and remembered values. Raises CannotFill."""
    try:
        document = json.loads(item.body, parse_float=Decimal)
    except (ValueError, ArithmeticError):
        raise CannotFill("the item has a number that is too large to read") from None
    values: dict[str, Any] = {}
    for name in names_in([answer.headers, answer.body], ANSWER_PLACEHOLDER):
        first, *path = name.split(".")
        is_of_item = first == ITEM and name not in known
        values[name] = member(document, path) if is_of_item else known.get(name)
        if values[name] is None:
            raise CannotFill(f"there is no value for {{{name}}}")

    try:
        headers, body = fill_headers(answer.headers, values), b""
        if answer.body is not None and answer.content_type is None:
            headers["Content-Type"] = "application/json"
        if answer.is_text:
            body = fill_body(answer.body, values, answer.content_type or "").encode()
        elif answer.body is not None:
            body = encode_json(fill_json(answer.body, values))
        fields = [(name.encode(), value.strip().encode()) for name, value in headers.items()]
    except UnicodeError:
        raise CannotFill("a value is not valid text") from None
    return Response(item.status, fields, body)
