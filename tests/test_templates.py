from proxy.templates import fill, fill_json, names_in


def test_a_value_is_never_read_as_a_template_and_unknown_braces_stay():
    values = {"a": "{b}", "b": "\\1", "Order id": "7"}
    assert fill("{a} {b} {Order id} {c} {{a}}", values) == "{b} \\1 7 {c} {{b}}"


def test_json_keeps_its_shape_whatever_the_values_hold():
    template = {"by": ["{a}", "#{n}", "{n}", 5, None], "{a}": True}
    filled = fill_json(template, {"a": '", "x": "', "n": 409})
    assert filled == {"by": ['", "x": "', "#409", 409, 5, None], "{a}": True}
    assert list(names_in(template)) == ["a", "n", "n"]
