"""With 500 routes, a scrape, the overview and a reload leave the event loop to the payments."""

import asyncio

import psutil

ROUTES = [{"name": f"r{number}", "path": f"/r{number}/{{id}}/pay"} for number in range(500)]


async def test_the_loops_thread_does_little_of_that_work(start):
    proxy = await start(routes=ROUTES)
    process = psutil.Process(proxy.process.pid)

    def cpu_s():
        spent = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        return spent.pop(process.pid), sum(spent.values())

    async def share_of_the_loop(work):
        """Of the CPU, which a busy machine does not change. Repeated until it can be measured."""
        loop_before, others_before = cpu_s()
        loop = others = 0
        while loop + others < 0.4:
            await work()
            loop_now, others_now = cpu_s()
            loop, others = loop_now - loop_before, others_now - others_before
        return loop / (loop + others)

    async def add_a_route():
        routes = proxy.config["routes"]
        line = await proxy.reconfigure(routes=[*routes, {"path": f"/new{len(routes)}"}])
        assert line["routes"] == len(routes) + 2  # the new one, and `unmatched`

    for some in (range(250), range(250, 500)):
        await asyncio.gather(*(proxy.pay(f"k{n}", path=f"/r{n}/1/pay") for n in some))
    assert await share_of_the_loop(lambda: proxy.api("GET", "/metrics")) < 0.5
    assert await share_of_the_loop(lambda: proxy.api("GET", "/api/overview")) < 0.5
    assert await share_of_the_loop(add_a_route) < 0.5
