import pytest

from proxy.templates import CannotFill, fill, fill_body, fill_headers, fill_json, names_in


def test_a_value_is_never_read_as_a_template_and_unknown_braces_stay():
    values = {"a": "{b}", "b": "\\1", "Order id": "7"}
    assert fill("{a} {b} {Order id} {c} {{a}}", values) == "{b} \\1 7 {c} {{b}}"


def test_json_keeps_its_shape_whatever_the_values_hold():
    template = {"by": ["{a}", "#{n}", "{n}", 5, None], "{a}": True}
    filled = fill_json(template, {"a": '", "x": "', "n": 409})
    assert filled == {"by": ['", "x": "', "#409", 409, 5, None], "{a}": True}
    assert list(names_in(template)) == ["a", "n", "n"]


def test_a_value_stays_text_in_a_header():
    values = {"order": "a/b?c", "url": "https://shop.example/?a", "paid": True}
    headers = {"Location": "/orders/{order}", "Content-Location": "{url}", "X": "{order} {paid}"}
    assert list(fill_headers(headers, values).values()) == [
        "/orders/a%2Fb%3Fc",
        "https://shop.example/?a",
        "a/b?c true",
    ]
    with pytest.raises(CannotFill):
        fill_headers({"X": "{order}"}, {"order": "a\r\nSet-Cookie: b"})


def test_a_value_stays_text_in_a_body():
    values = {"order": '<"a">'}
    assert fill_body('{"order": "{order}"}', values) == r'{"order": "<\"a\">"}'
    assert fill_body("<p>{order}", values, "text/html") == "<p>&lt;&quot;a&quot;&gt;"
    assert fill_body("o={order}", values, "application/x-www-form-urlencoded") == "o=%3C%22a%22%3E"
    assert fill_body("Paid {order}", values) == 'Paid <"a">'
