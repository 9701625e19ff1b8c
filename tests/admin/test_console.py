"""The console, in a real Chromium."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.admin import crowd
from tests.admin.browsers import fire_timer, inspect, sign_in, titled
from tests.admin.desk import Desk
from tests.rig import eventually, sql

HOSTILE = """<img src=x onerror="document.title='owned'"><script>alert(1)</script>&amp;#?"""


async def test_an_operator_settles_two_doubts_and_erases_a_response(page, desk):
    await desk.put("silent", "lapsed", age_s=30)
    await desk.put("lost", age_s=2550, remembered={"order": "o-17"})
    await desk.sql("UPDATE idempotency_records SET probes = 2, probed_at = now()")
    await desk.sql("UPDATE idempotency_records SET probe_result = 'the backend answered 503'")
    desk.reload(routes=[{"name": "payments", "path": "/payments", "probe": {"path": "/{key}"}}])
    await sign_in(page, desk.url, "a-wrong-token")
    await expect(page.get_by_role("alert")).to_have_text("That token is not accepted.")
    await inspect(page, "gate")
    await sign_in(page, desk.url)
    await titled(page, "2 payments in doubt")
    cards, dialog = page.get_by_role("article"), page.get_by_role("dialog")
    for text in ("lost", "for 42 min", "connection was lost", "o-17", "answered 503. Tried 2"):
        await expect(cards.first).to_contain_text(text)

    await cards.first.get_by_role("button", name="complete").click()
    await dialog.get_by_label("Status").fill("201")
    await dialog.get_by_label("Reason").fill("found as pay_7")
    for headers, body, complaint in (
        ("Content-Type: application/json", "{id: 7}", "this is not JSON"),
        ("Content-Length: 1", '{"id": 7}', "leave out Content-Length"),
        ("Content-Type: application/json", '{"id": 7}', None),
    ):
        await dialog.get_by_label("Headers").fill(headers)
        await dialog.get_by_label("Body").fill(body)
        await dialog.get_by_role("button", name="Store this response").click()
        if complaint:
            await expect(dialog.get_by_role("alert")).to_contain_text(complaint)
    await titled(page, "1 payment in doubt")
    await expect(page.get_by_role("status")).to_contain_text("Completed lost.")

    # By keyboard alone. The first Enter on the last button is refused: force is not ticked.
    for key in ("Tab", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(dialog).to_contain_text("the customer is charged twice")
    for key in ("Tab", *"dead", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(dialog.get_by_role("checkbox")).to_be_focused()
    for key in ("Space", "Tab", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await titled(page, "Nothing is in doubt")

    await page.keyboard.type("/lost\n")
    await expect(cards).to_contain_text("Completed with 201")
    await page.get_by_role("button", name="Erase the response").click()
    await dialog.get_by_label("Reason").fill("request 9")
    await dialog.get_by_role("button", name="Erase the response").click()
    await expect(cards).to_contain_text("Get 410")

    trail = [(each["action"], each["reason"]) for each in (await desk.get("audit"))["entries"]]
    assert trail == [("erase", "request 9"), ("release", "dead"), ("complete", "found as pay_7")]
    await page.get_by_role("button", name="Sign out").click()
    assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert "request 9" not in await page.content()


async def test_hostile_text_stays_text_and_fits_a_phone(page, desk):
    key = f"{HOSTILE}\u202e{'w' * 150}"
    await desk.decide("release", await desk.put(key), reason=HOSTILE)
    await desk.put(key, path=HOSTILE, route=HOSTILE, why=HOSTILE, remembered={HOSTILE: HOSTILE})
    desk.reload(routes=[{"name": HOSTILE, "path": "/payments"}])
    await page.set_viewport_size({"width": 360, "height": 700})
    await sign_in(page, desk.url)

    async def shows_it(times, within="#page"):
        assert (await page.locator(within).text_content()).count(HOSTILE) == times
        assert await page.locator("#page img, #page script, dialog img").count() == 0
        overflow = "(el) => el.scrollWidth - el.clientWidth"
        for box in await page.locator("html, dialog, #page .card").all():
            assert await box.evaluate(overflow) == 0

    await titled(page, "1 payment in doubt")
    await shows_it(11)
    await expect(page.get_by_role("article")).to_contain_text("U+202E")
    await page.get_by_role("button", name="not: release").click()
    await shows_it(4, "dialog")
    await page.keyboard.press("Escape")
    for link, title, times in (
        ("Rules", "Rules in force", 1),
        ("Audit trail", "Audit trail", 3),
        ("onerror", "1 record found", 9),
    ):
        await page.get_by_role("link", name=link).click()
        await titled(page, title)
        await shows_it(times)

    # Should a later change build markup from a string, the browser will refuse it.
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")


async def test_the_page_is_honest_while_loading_stale_or_cut_off(page, link, tmp_path):
    async with Desk(link.url, tmp_path) as desk:
        answer_now = asyncio.Event()

        async def delay(route):
            await answer_now.wait()
            await route.continue_()

        await page.route("**/api/records?*", delay, times=1)
        await sign_in(page, desk.url)
        await expect(page.get_by_text("Loading…")).to_be_visible()
        answer_now.set()
        await titled(page, "Nothing is in doubt")

        await crowd.fill(desk.database_url, 30, one_in_doubt_of=1)
        await fire_timer(page)
        await titled(page, "30 payments in doubt")
        await expect(page).to_have_title(re.compile(r"^\(30\)"))
        await page.get_by_role("button", name="Show more").click()
        await expect(page.get_by_role("article")).to_have_count(30)

        # Someone else decides while the dialog is open.
        await page.get_by_role("button", name="not: release").first.click()
        [oldest] = (await desk.get("records", limit=1))["records"]
        await desk.decide("complete", oldest["id"], status=201)
        await page.get_by_label("Reason").fill("not found")
        await page.get_by_role("button", name="Release the key").click()
        await expect(page.get_by_role("dialog")).to_contain_text(
            "alice had already completed it, at"
        )
        await page.keyboard.press("Escape")
        await titled(page, "29 payments in doubt")

        await link.stop()
        await fire_timer(page)
        await expect(page.get_by_role("alert")).to_contain_text("What you see is from")
        await page.get_by_role("searchbox").fill("unknown")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("This page could not be loaded")).to_be_visible()
        await link.start()
        await eventually(desk.context.store.health.is_writable)
        await fire_timer(page)
        await titled(page, "No record found")
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_traffic_adds_up_all_workers_and_shows_shadow_duplicates(page, start, database_url):
    routes = [{"path": "/payments"}, {"name": "trial", "path": "/payouts", "mode": "shadow"}]
    proxy = await start(workers=2, routes=routes)
    for _ in range(12):
        await proxy.pay("key")
    await proxy.pay("a", path="/payouts")
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_records WHERE key = 'a'"))
    for key in ("a", "a", "b", None):
        await proxy.pay(key, path="/payouts")
    await eventually(lambda: len(proxy.logged("shadow", route="trial")) == 5)

    await sign_in(page, f"{proxy.admin_url}/#/traffic")
    rows = page.get_by_role("listitem")
    await expect(rows.filter(has_text="replayed").first).to_have_text(re.compile(r"\.11$"))
    await expect(rows.filter(has_text="trial")).to_have_text(
        "trial1 more would be refused.2 of 52 replayed1 key missing"
    )
    await inspect(page, "traffic")
