"""Tests that the leader's inbox keeps a flood of calls in order, and lets reports pass it."""

from roost_gcs.inbox import CALLS_PER_TURN, Inbox


async def test_a_flood_of_calls_comes_in_order_over_many_turns_and_holds_up_no_report():
    inbox, flood = Inbox(), list(range(3 * CALLS_PER_TURN))
    await inbox.put_calls(flood)
    await inbox.put(["report"])
    turns = [await inbox.take() for _ in range(3)]
    assert [items for _, items in turns] == [["report"], [], []]
    assert [call for calls, _ in turns for call in calls] == flood
    assert {len(calls) for calls, _ in turns} == {CALLS_PER_TURN}
