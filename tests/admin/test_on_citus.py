"""Listings cross every shard, through a coordinator that refuses some SQL."""

import pytest

from tests.admin import test_browsing, test_bulk
from tests.admin.desk import Desk
from tests.rig import citus


@pytest.mark.skipif(not citus.is_installed(), reason=citus.MISSING)
async def test_operators_search_and_decide_across_shards(tmp_path, monkeypatch):
    async with citus.Citus(workers=1, shards=4) as cluster, Desk(cluster.url, tmp_path) as desk:
        await test_browsing.test_records_are_found_by_value_attempt_and_time(desk, monkeypatch)
        await desk.sql("DELETE FROM idempotency_records")
        await test_bulk.test_only_a_decided_completion_is_reopened(desk)
        await test_bulk.test_the_loser_learns_who_decided_what_and_when(desk)
        for test in (
            test_bulk.test_a_reopened_record_has_a_new_id_and_the_old_one_is_told_who_decided,
            test_bulk.test_erasing_twice_is_one_decision_and_the_second_is_told_whose,
            test_browsing.test_doubts_are_filtered_by_the_cause_that_they_show,
        ):
            await desk.sql("TRUNCATE idempotency_records, idempotency_audit")
            await test(desk)
        assert (await desk.get("overview"))["recent_late_successes"] == 0
