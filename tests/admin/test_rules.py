"""`/api/rules` follows the `Rule` model, and leaves out whatever could hold a secret."""

import json

from proxy.admin import rules
from proxy.fields.network import HeaderFields, WebUrl
from proxy.fields.scalars import Duration, Label, optional, setting
from proxy.rules.probe import Probe
from proxy.rules.rule import Rule


class LaterProbe(Probe):
    query: Label = setting("hunter2", "Free text that is sent to another server.")
    patience: Duration = setting("2s", "A new duration.")


class LaterRule(Rule):
    colour: Label = setting("green", "A new plain field.")
    password: Label = setting("hunter2", "Declared as secret.", secret=True)
    notify: WebUrl = optional("A URL that nobody declared as secret.")
    extra_headers: HeaderFields = setting({"X-Key": "hunter2"}, "Nor these.")
    second_probe: LaterProbe = setting({"path": "/hunter2/{key}"}, "A new section.")


def test_a_new_field_is_shown_unless_it_could_hold_a_secret():
    rule = LaterRule(path="/pay", notify="https://example.test/hunter2", place="hunter2.yaml")
    shown = rules._view_of(LaterRule)(**rules._json_value(rule)).model_dump(mode="json")
    assert (shown["colour"], shown["second_probe"]["patience_seconds"]) == ("green", 2)
    assert "hunter2" not in json.dumps(shown)
