"""The console on the morning after an outage, in Chromium and in Firefox."""

import asyncio

from playwright.async_api import expect

from proxy.telemetry import metrics
from tests.admin.browsers import (
    AXE,
    PHONE,
    VIOLATIONS,
    fire_timer,
    inspect,
    outage,
    sign_in,
    titled,
)
from tests.admin.firefox import ENTER, firefox
from tests.admin.test_sign_on import HEADER, person, sign_on
from tests.rig import TOKEN
from tests.rules import issuer

FOCUSED_KEY = "document.activeElement.closest('article')?.querySelector('h2').textContent"
IS_UNCOVERED = """(element) => {
    const {x, y, height} = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + 1, y + height / 2));
}"""


async def id_of(desk, key):
    return (await desk.get("records", key=key))["records"][0]["id"]


async def test_one_routes_doubts_are_filtered_previewed_and_settled(page, desk):
    await outage(desk, 300)
    await sign_in(page, desk.url)
    await titled(page, "300 payments in doubt")
    await page.get_by_role("combobox", name="Route").select_option("refunds")
    await page.get_by_role("button", name="Filter").click()
    await titled(page, "100 payments match")
    await page.get_by_role("button", name="Select all").click()
    await expect(page.locator("#selected")).to_have_text("100 selected")
    await page.get_by_label("Select key-1", exact=True).uncheck()
    await inspect(page, "selected")

    await desk.decide("release", await id_of(desk, "key-4"), reason="unpaid")
    await page.locator("#complete-many").click()
    dialog = page.get_by_role("dialog")
    await expect(dialog.get_by_role("status")).to_contain_text("98 of 99 can be completed")
    await expect(dialog.locator("li").first).to_contain_text("A-4alice had already released it")
    await dialog.get_by_label("Reason").fill("in the acquirer's report")
    await dialog.get_by_label("Body").fill('{"order": "{ordre}"}')
    await dialog.get_by_role("button", name="Complete 98 payments").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("no value for {ordre}")
    assert await dialog.get_by_role("alert").evaluate(IS_UNCOVERED)
    await dialog.get_by_label("Body").fill('{"order": "{order}"}')
    await inspect(page, "preview")
    await page.route("**/decisions", lambda route: route.fulfill(status=504, json={}), times=1)
    await dialog.get_by_role("button", name="Complete 98 payments").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("may have been recorded")
    await desk.decide("release", await id_of(desk, "key-7"))
    await dialog.get_by_role("button", name="Complete 98 payments").click()
    await expect(dialog.get_by_role("heading")).to_have_text("Completed 97 of 99")
    await expect(dialog.locator("li")).to_have_count(99)
    await page.set_viewport_size(PHONE)
    await inspect(page, "phone-results")
    await dialog.get_by_role("button", name="Done").click()
    await titled(page, "1 payment matches")
    await page.evaluate("scrollTo(0, 0)")
    await inspect(page, "phone-filtered")
    [[answer]] = await desk.sql("SELECT answer FROM idempotency_records WHERE key = 'key-10'")
    assert answer.endswith(b'{"order": "A-10"}')

    await page.keyboard.type("/A-299\n")
    await expect(page.get_by_role("article")).to_contain_text("key-299")
    await page.get_by_role("searchbox").fill("key-10")
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="reopen").click()
    await dialog.get_by_label("Reason").fill("another order's")
    await inspect(page, "phone-dialog")
    await dialog.get_by_role("button", name="Reopen it").click()
    await expect(page.get_by_role("article")).to_contain_text("Reopened, in doubt")

    await desk.decide("release", await desk.put("silent", "lapsed", age_s=1), force=True)
    await page.set_viewport_size({"width": 1280, "height": 900})
    await page.get_by_role("link", name="Audit trail").click()
    attempt = (await desk.get("audit", limit=1))["entries"][0]["attempt"]
    entry = page.get_by_role("listitem").first
    await expect(entry).to_contain_text(f"by forcesilentroute paymentsattempt {attempt}")
    badge, link = [await entry.locator(each).bounding_box() for each in (".badge", "a")]
    assert badge["x"] + badge["width"] < link["x"]
    await expect(page.get_by_role("status")).to_be_empty()
    await inspect(page, "audit")


async def test_the_list_keeps_its_place_and_no_result_is_lost(page, desk):
    await outage(desk, 60)
    await sign_in(page, desk.url)
    cards, dialog = page.locator("article"), page.locator("dialog")
    await page.locator("#more").click()
    await expect(cards).to_have_count(50)
    await expect(cards.nth(25)).to_be_focused()

    button = cards.nth(39).locator("button").last
    await button.hover()
    place = await cards.nth(39).bounding_box()
    await desk.decide("release", await id_of(desk, "key-1"))
    await fire_timer(page)
    await expect(page.locator("#freshness")).to_contain_text("Paused")
    await button.click()
    await expect(dialog).to_contain_text("orderA-40")
    await dialog.get_by_label("Reason").fill("unpaid")
    await dialog.get_by_role("button", name="Release the key").click()
    await expect(cards.nth(38)).to_be_focused()
    assert (await page.evaluate(FOCUSED_KEY), await cards.count()) == ("key-41", 50)
    assert abs((await cards.nth(38).bounding_box())["y"] - place["y"]) < 2

    await cards.nth(38).locator("a").click()
    await titled(page, "1 record found")
    await page.go_back()
    await expect(cards.nth(38).locator("a")).to_be_focused()
    assert await cards.count() == 50
    assert abs((await cards.nth(38).bounding_box())["y"] - place["y"]) < 2

    # On a slow link, the dialog is closed before the answer comes. The second time, it loses.
    for key, result in (("key-41", "Released key-41"), ("key-42", "alice had already completed")):
        go_on, record = asyncio.Event(), await id_of(desk, key)

        async def delay(route, _request, go_on=go_on):
            await go_on.wait()
            await route.continue_()

        await page.route("**/release", delay, times=1)
        await page.locator(f"#release-{record}").click()
        await dialog.get_by_label("Reason").fill("unpaid")
        await dialog.get_by_role("button", name="Release the key").click()
        await dialog.get_by_role("button", name="it is being sent").click()
        await expect(page.locator("#notices")).to_contain_text("cannot be cancelled")
        if key == "key-42":
            await desk.decide("complete", record, status=402)
        go_on.set()
        await expect(page.locator("#notices .banner")).to_contain_text(result)
        await expect(page.locator(f"#{record}")).to_have_count(0)

    await page.goto(f"{desk.url}/#/search?key=key-42")
    await expect(cards.locator(".badge.warn")).to_have_text("Completed with 402")
    await page.set_viewport_size(PHONE)
    await fire_timer(page)
    await expect(page.locator("#notices")).to_contain_text("failed")
    await inspect(page, "phone-notice")


async def test_single_sign_on_asks_for_no_token_and_a_reader_gets_no_buttons(page, desk, tmp_path):
    (keys := tmp_path / "keys.json").write_bytes(issuer.jwks("one"))
    route = {
        "name": "payments",
        "path": "/payments",
        "scope": "jwt:sub",
        "jwt": {"jwks_file": str(keys), "audience": "payments"},
        "also_look_up": {"scope": "header:Authorization"},
        "replay_merge": {"duplicate": True},
        "outcomes": [{"status": 200, "body": {"status": ["failed"]}, "then": "free"}],
        "probe": {"path": "/payments/{key}", "absent_after": "10m"},
    }
    trial = {"name": "trial", "path": "/payouts", "mode": "shadow"}
    desk.reload(admin={"jwt": sign_on({"jwks_file": str(keys)})}, routes=[route, trial])
    await desk.put("lost", remembered={"order": "A-17"})
    await desk.put("seen", "completed", route="trial")
    await desk.sql(
        "UPDATE idempotency_records SET probes = 3, probed_at = now(), probe_result = $1",
        "control failed: the backend answered 404",
    )
    await page.goto(desk.url)
    await expect(page.get_by_role("alert")).to_contain_text("through your single sign-on")
    await expect(page.get_by_label("Operator token")).to_be_hidden()

    await page.set_extra_http_headers({HEADER: person()})
    metrics.PROBE_CONTROL_FAILING.labels("payments").set(1)
    try:
        await page.reload()
        await expect(page.locator("#page")).to_contain_text("payments fails its control")
    finally:
        metrics.PROBE_CONTROL_FAILING.labels("payments").set(0)
    card = page.get_by_role("article")
    await expect(card).to_contain_text("Broken probe")
    await expect(page.locator("#operator")).to_have_text("ana@shop.example (read only)")
    assert await page.locator("article button, article input, .selection").count() == 0
    await page.emulate_media(color_scheme="dark")
    await inspect(page, "reader")
    await page.emulate_media(color_scheme="light")

    await page.set_extra_http_headers({HEADER: person(groups=["oncall"])})
    await page.get_by_role("button", name="Refresh").click()
    await card.get_by_role("button", name="not: release").click()
    await page.get_by_label("Reason").fill("unpaid")
    await page.get_by_role("button", name="Release the key").click()
    await titled(page, "Nothing is in doubt")
    await page.keyboard.type("/seen\n")
    await expect(card).to_contain_text("Reach the backend, and may be charged again")
    await page.get_by_role("link", name="Rules").click()
    for text in (
        "up to 255 characters",
        "required of requests with cookies",
        '{"duplicate":true}',
        "scope: header:authorization",
        "status=failed: free",
        "if it passes its control",
    ):
        await expect(card.first).to_contain_text(text)
    await inspect(page, "rules")


async def test_firefox_settles_one_doubt_and_then_many(desk, tmp_path):
    await outage(desk, 90)
    async with firefox(tmp_path) as browser:
        await browser.goto(desk.url)
        await browser.type("#token", TOKEN + ENTER)
        await browser.click("#more")
        record = await id_of(desk, "key-40")
        await browser.click(f"#release-{record}")
        await browser.shows("dialog", "A-40")
        await browser.type("[name=reason]", "unpaid")
        await browser.click("dialog .danger")
        await browser.shows("#page h1", "89 payments in doubt")
        assert await browser.evaluate(FOCUSED_KEY) == "key-41"
        await browser.click(f"#open-{await id_of(desk, 'key-41')}")
        await browser.shows("#page h1", "1 record found")
        await browser.evaluate("history.back()")
        await browser.shows("#page h1", "89 payments in doubt")
        assert await browser.evaluate(FOCUSED_KEY) == "key-41"
        assert await browser.evaluate("scrollY") > 5000

        await browser.goto(f"{desk.url}/#/?route=payouts")
        await browser.shows("#page h1", "match")
        await browser.click("#select-all")
        await browser.shows("#selected", "30 selected")
        await browser.click("#release-many")
        await browser.shows("dialog", "30 of 30 can be released")
        await browser.evaluate(AXE)
        assert await browser.evaluate(VIOLATIONS) == ""
        await browser.type("[name=reason]", "unpaid")
        await browser.click("dialog .danger")
        await browser.shows("dialog", "Released 30 of 30")
        assert browser.errors == []
    assert await desk.keys(route="payouts") == []
