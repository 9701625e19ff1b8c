"""The console when the records change under it, on a phone, and when something else goes wrong.

Starting a browser is slow, so each test takes one browser through several situations.
"""

import aiohttp
from aiohttp import web
from playwright.async_api import expect

from proxy.store.vault import Vault
from tests.admin.browsers import HOLD_TIMER, fire_timer, inspect, outage, sign_in, titled
from tests.admin.desk import WHY
from tests.admin.test_access import BOB
from tests.admin.test_sign_on import HEADER, person, sign_on
from tests.rig import TOKEN, free_port
from tests.rules import issuer
from tests.store.support import new_claim

LONG_NAME = "alexandra.konstantinopoulos@payments-support.example"


async def as_bob(desk, action, record, **fields):
    reply = await desk.api("POST", f"/api/records/{record}/{action}", WHY | fields, token=BOB)
    assert reply.status == 200, reply.body
    return reply.json["id"]


async def visit(page, desk, address, title):
    await page.goto(f"{desk.url}/#{address}")
    await titled(page, title)


async def confirm(page):
    await page.get_by_label("Reason").fill("checked")
    await page.locator("dialog .buttons button").last.click()


async def refresh(page):
    """Lets the timer fire, with the pointer away from the list."""
    await page.mouse.move(0, 0)
    await fire_timer(page)


async def test_two_people_decide_one_record(page, desk):
    routes = [{"path": "/payments"}, {"name": "trial", "path": "/trial", "mode": "shadow"}]
    desk.reload(admin={"tokens": {"alice": TOKEN, "bob": BOB}}, routes=routes)
    await sign_in(page, desk.url)
    await titled(page, "Nothing is in doubt")
    dialog, cards = page.get_by_role("dialog"), page.get_by_role("article")

    # Each dialog is opened before Bob reopens the record, and confirmed once it looks the same.
    for action in ("release", "complete", "reopen", "erase"):
        record = await desk.put(action, remembered={"order": f"of-{action}"})
        is_completed = action in ("reopen", "erase")
        if is_completed:
            await as_bob(desk, "complete", record, status=201)
        await visit(page, desk, f"/search?key={action}", "1 record found")
        await page.locator(f"#{action}-{record}").click()
        if not is_completed:
            await as_bob(desk, "complete", record, status=201)
        reopened = await as_bob(desk, "reopen", record)
        if is_completed:
            await as_bob(desk, "complete", reopened, status=201)
        before = await desk.snapshot()
        if action == "complete":
            await dialog.get_by_label("Body").fill("{}")
        await confirm(page)
        last = "completed" if is_completed else "reopened"
        await expect(dialog.get_by_role("alert")).to_contain_text(f"bob had already {last} it")
        assert await desk.snapshot() == before
        await dialog.get_by_role("button", name="Close").click()

    # The same in bulk, after the preview.
    await visit(page, desk, "/?value=of-release", "1 payment matches")
    await page.locator("#select-all").click()
    await page.locator("#release-many").click()
    await expect(dialog).to_contain_text("1 of 1 can be released")
    [record] = (await desk.get("records", key="release"))["records"]
    await as_bob(desk, "reopen", await as_bob(desk, "complete", record["id"], status=402))
    await confirm(page)
    await expect(dialog).to_contain_text("Released 0 of 1")
    await expect(dialog).to_contain_text("bob had already reopened it")

    # A search by order finds the doubt, the payment under another key, and the decisions.
    paid = await desk.put("paid", "completed", remembered={"order": "of-release"})
    await visit(page, desk, "/search?key=of-release", "2 records found")
    await expect(cards.last).to_contain_text("Completed with 201")
    badges = ["Reopened", "Completed with 402", "Reopened", "Completed with 201"]
    await expect(page.locator("aside .badge")).to_have_text(badges)
    await inspect(page, "search")

    await page.locator(f"#erase-{paid}").click()
    await as_bob(desk, "erase", paid)
    await confirm(page)
    await expect(page.locator("#notices")).to_contain_text("bob had already erased it")
    await page.get_by_role("button", name="Dismiss").click()

    # In shadow mode, nothing promises that a retry is safe. A single completion is filled in.
    record = await desk.put("seen", route="trial", remembered={"order": "A/1"})
    await desk.put("also", "completed", route="trial", remembered={"order": "A/1"})
    await desk.sql("UPDATE idempotency_records SET probed_at = now(), probe_result = 'not found'")
    await visit(page, desk, "/search?key=A/1", "2 records found")
    await page.locator(f"#complete-{record}").click()
    await expect(dialog).to_contain_text("may be charged again")
    await expect(dialog).not_to_contain_text("none reaches the backend")
    await dialog.get_by_label("Headers").fill("Location: /orders/{order}")
    await dialog.get_by_label("Body").fill("{order} is paid")
    await confirm(page)
    await expect(page.locator("#notices")).to_contain_text("may be charged again")
    for text in ("Was in doubt", "The connection was lost.", "Last probeNot found."):
        await expect(page.locator(f"#{record}")).to_contain_text(text)
    [row] = await desk.sql(
        "SELECT id, attempt::text, answer FROM idempotency_records WHERE key = 'seen'"
    )
    stored = Vault().open_response(row["id"], row["attempt"], 200, row["answer"])
    assert (stored.headers, stored.body) == ([(b"Location", b"/orders/A%2F1")], b"A/1 is paid")

    await page.get_by_role("button", name="Erase 2 responses").click()
    await expect(dialog).to_contain_text("may be charged again")
    await expect(dialog).not_to_contain_text("is not charged")
    await confirm(page)
    await dialog.get_by_role("button", name="Done").click()
    await titled(page, "No record found")

    await visit(page, desk, "/audit", "Audit trail")
    await page.get_by_label("Who").fill("alice")
    await page.get_by_label("Action").select_option("erase")
    await page.get_by_role("button", name="Filter").click()
    await expect(page.locator(".trail .badge")).to_have_text(["Erased", "Erased"])
    await inspect(page, "audit-filtered")


async def test_what_is_selected_is_what_was_counted_and_the_page_stays_fresh(page, desk):
    only = await desk.put("only")
    await sign_in(page, desk.url)
    dialog, cards = page.get_by_role("dialog"), page.get_by_role("article")
    await page.get_by_label("Select only").check()
    await page.get_by_role("link", name="History").click()
    await titled(page, "1 record found")
    await page.locator(f"#release-{only}").click()
    await confirm(page)
    await titled(page, "No record found")
    await desk.put("only")
    await refresh(page)
    await titled(page, "1 record found")
    await desk.sql("DELETE FROM idempotency_records")
    await page.go_back()
    await titled(page, "Nothing is in doubt")
    await outage(desk, 250)
    await refresh(page)
    await titled(page, "250 payments in doubt")
    await expect(page.locator("#selected")).to_have_text("0 selected")

    for key in ("a", "b"):
        await desk.put(key, route="refunds", why="the backend answered 504")
    await page.get_by_role("button", name="Refresh").click()
    await expect(page.locator("#causes li")).to_have_text(
        ["The backend answered 502.250", "The backend answered 504.2"]
    )
    await inspect(page, "doubts")
    await page.get_by_role("combobox", name="Route").select_option("refunds")
    await expect(page.locator("#select-all")).to_be_disabled()
    await expect(page.locator("#selected")).to_have_text("Apply the filter first")

    await page.get_by_role("link", name="answered 504").click()
    await titled(page, "2 payments match")
    await cards.first.hover()
    for key in ("c", "d", "e"):
        await desk.put(key, route="refunds", why="the backend answered 504")
    await fire_timer(page)
    await expect(page.locator("#freshness")).to_contain_text("Paused")
    await page.get_by_role("button", name="Select all 2").click()
    await page.locator("#release-many").click()
    await expect(dialog.locator("li").first).to_contain_text("refunds · the backend answered 504")
    await expect(dialog.locator("li time")).to_have_count(2)
    await inspect(page, "bulk-release")
    await confirm(page)
    await dialog.get_by_role("button", name="Done").click()
    await titled(page, "3 payments match")
    assert await desk.keys(cause="504") == ["c", "d", "e"]

    # 90 doubts within the minute 07:12, and the others just before and after it.
    await desk.sql("""
        UPDATE idempotency_records
        SET claimed_at = '2026-03-01 07:12Z'::timestamptz
            + (substr(key, 5)::int - 100) * interval '667 ms'
        WHERE key LIKE 'key-%'""")
    await page.get_by_role("link", name="Clear").click()
    await titled(page, "253 payments in doubt")
    for time, title in (("07:12", "90 payments match"), ("07:12:00", "2 payments match")):
        await page.get_by_label("Received from").fill(f"2026-03-01 {time}")
        await page.get_by_label("Until").fill(f"2026-03-01 {time}")
        await page.get_by_role("button", name="Filter").click()
        await titled(page, title)

    # Another proxy records a late success. This one's own counter knows nothing of it.
    claim = new_claim("late")
    await desk.context.store.decisions.audit_late_success(claim, 201, "its release")
    await refresh(page)
    await expect(page.locator("#page .banner")).to_contain_text("1 payment succeeded after")


async def test_a_phone_shows_a_payment_at_once_and_refreshes(page, desk):
    await outage(desk, 30)
    desk.reload(admin={"tokens": {LONG_NAME: TOKEN}})
    phone = await page.context.browser.new_page(is_mobile=True, has_touch=True)
    await phone.add_init_script(HOLD_TIMER)
    for width, height in ((320, 568), (390, 664)):
        await phone.set_viewport_size({"width": width, "height": height})
        await (sign_in(phone, desk.url) if width == 320 else phone.reload())
        await titled(phone, "30 payments in doubt")
        await inspect(phone, f"phone-{width}")
        assert (await phone.locator("#operator").bounding_box())["height"] < 30
        await expect(phone.locator("article h2").first).to_be_in_viewport(ratio=1)
        await expect(phone.get_by_label("Until")).to_be_hidden()
    await phone.locator("summary").tap()
    await expect(phone.get_by_label("Until")).to_be_visible()
    await inspect(phone, "phone-filter")
    await phone.get_by_label("Select key-1", exact=True).tap()
    await desk.put("new")
    await phone.evaluate("Date.now = ((now) => () => now() + 10_000)(Date.now)")  # the tap is over
    await fire_timer(phone)
    await titled(phone, "31 payments in doubt")
    await expect(phone.locator("#selected")).to_have_text("1 selected")
    await expect(phone.get_by_label("Until")).to_be_visible()


async def test_mishaps_are_explained_in_plain_words(page, desk):
    record = await desk.put("key")
    await sign_in(page, desk.url)
    await titled(page, "1 payment in doubt")
    dialog, listings = page.get_by_role("dialog"), []
    page.on("request", lambda request: "/api/records" in request.url and listings.append(request))

    for query, explanation, calls in (
        ("since=2026-02-31", "“2026-02-31” is not a time", 0),
        ("route=%00", "no NUL character", 1),
    ):
        await page.goto(f"{desk.url}/#/?{query}")
        await expect(page.locator("#page")).to_contain_text(explanation)
        for _ in range(2):
            async with page.expect_request_finished(lambda each: "overview" in each.url):
                await refresh(page)
        assert len(listings) == calls
    await page.get_by_role("link", name="without a filter").click()

    await page.locator(f"#release-{record}").click()
    await page.get_by_label("Reason").fill("a long story")
    for _ in range(3):
        await page.keyboard.press("Escape")
    await expect(dialog.get_by_role("alert")).to_contain_text("What you typed is kept")

    desk.reload(admin={"tokens": {"bob": BOB}})
    async with page.expect_request_finished(lambda each: "overview" in each.url):
        await refresh(page)
    await dialog.get_by_role("button", name="Release the key").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("Your token is no longer accepted")
    await expect(page.get_by_label("Reason")).to_have_value("a long story")
    await dialog.get_by_role("button", name="Cancel").click()
    await expect(page.locator("#sign-in-error")).to_contain_text("Sign in again")

    await page.route("**/api/**", lambda route: route.abort(), times=1)
    await page.get_by_label("Operator token").fill(BOB)
    await page.keyboard.press("Enter")
    await expect(page.locator("#sign-in-error")).to_contain_text("The proxy does not answer")
    assert "alice" not in await page.content()
    await page.get_by_label("Operator token").fill(BOB)
    await page.keyboard.press("Enter")
    await expect(page.locator("#operator")).to_have_text("bob")


async def test_single_sign_on_through_a_gateway_with_a_cookie_and_a_prefix(page, desk, tmp_path):
    (keys := tmp_path / "keys.json").write_bytes(issuer.jwks("one"))
    desk.reload(admin={"jwt": sign_on({"jwks_file": str(keys)})})
    record, port = await desk.put("key"), free_port()
    url = f"http://127.0.0.1:{port}/payments-console/"

    async def gateway(request):
        if request.cookies.get("session") != "ana":
            return web.Response(status=401, text="<h1>Sign in</h1>", content_type="text/html")
        async with aiohttp.request(
            request.method,
            f"{desk.url}/{request.match_info['path']}",
            params=request.query,
            headers={**request.headers, HEADER: person(groups=["oncall"])},
            data=await request.read(),
        ) as response:
            body = await response.read()
            return web.Response(status=response.status, headers=response.headers, body=body)

    app = web.Application()
    app.router.add_route("*", "/payments-console/{path:.*}", gateway)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    session = [{"name": "session", "value": "ana", "url": url}]
    try:
        await page.context.add_cookies(session)
        await page.goto(url)
        await page.locator(f"#release-{record}").click()
        await page.context.clear_cookies()
        await confirm(page)
        await expect(page.locator("dialog .error")).to_contain_text("Your sign-on has ended")
        await page.context.add_cookies(session)
        await page.get_by_role("button", name="Release the key").click()
        await titled(page, "Nothing is in doubt")
    finally:
        await runner.cleanup()
    [entry] = await desk.sql("SELECT actor, reason FROM idempotency_audit")
    assert tuple(entry) == ("ana@shop.example", "checked")


async def test_a_lost_history_is_shown_and_an_operator_resumes_payments(page, desk):
    await desk.sql("""
        INSERT INTO idempotency_losses (
            loss, noticed_at, first_record, keys, since, uncovered_until
        )
        VALUES (gen_random_uuid(), now(), sha256(''), 7, '2026-03-01 07:12Z', '2026-03-01 07:15Z')
    """)
    await desk.put("lost", why="the database lost this record, and a proxy put it back")
    await desk.put("other")
    await sign_in(page, desk.url)
    banner = page.locator("#losses")
    for text in ("Payments are paused", "put back 7 keys", "07:15:00 UTC are not covered"):
        await expect(banner).to_contain_text(text)
    await banner.get_by_role("link").click()
    await titled(page, "1 payment matches")
    await inspect(page, "losses")
    await page.get_by_role("button", name="Resume payments").click()
    await confirm(page)
    await expect(page.locator("#notices")).to_contain_text("accepted again")
    await expect(banner).not_to_contain_text("paused")
    await expect(page.locator(".trail li")).to_contain_text("Resumedcheckedalice")
    assert (await desk.get("losses"))["paused"] is False
    assert (await desk.api("POST", "/api/resume", WHY)).json == {"losses": []}
