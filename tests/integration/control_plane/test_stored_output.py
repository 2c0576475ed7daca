"""Tests how logs are kept in a real Redis: merged reads, cuts, and the budget."""

import asyncio
import functools

import pytest

from roost.core.views.lookup import SubjectKind
from roost.protocol.output_pieces import OutputPiece
from roost.store.cluster_store import ClusterStore
from roost.store.output import logs, subjects
from roost.store.output.logs import cut_mark, read_output, write_logs, write_output
from roost.system.errors import Unavailable
from roost.v1.logs_pb2 import ReadLogsRequest
from roost_gcs.logs.replies import read_logs
from roost_gcs.logs.selection import LogSelection
from roost_raylet.logs.buffer import ProcessLog
from roost_raylet.logs.keeper import LogKeeper
from tests.support.redis import running_redis

KIB, MIB = 2**10, 2**20


@pytest.fixture(scope="module")
def redis_url():
    with running_redis() as url:
        yield url


@pytest.fixture
async def store(redis_url):
    store = await ClusterStore.connect(redis_url, "test")
    await store.redis.command("FLUSHALL")
    yield store
    await store.close()


def keeper_of(store, folder, budget_bytes=logs.ALL_OUTPUT_BYTES):
    return LogKeeper(functools.partial(write_logs, store, budget_bytes=budget_bytes), folder)


def worker(pid, job="job", max_bytes=8 * MIB):
    return ProcessLog(f"{job}:{pid}", job, (subjects.workers_of(job),), max_bytes, pid, "node")


def numbered(first, count):
    return "".join(f"line {number:09}\n" for number in range(first, first + count)).encode()


def task_id(number):
    return f"{'a' * 16}{number:012x}"


async def replies_of(store, subject="workers:job", task="", secrets=(), traceback="", **request):
    selection = LogSelection(SubjectKind.JOB, "", True, None, [subject], task, traceback)
    replies = [await read_logs(store, selection, ReadLogsRequest(**request), secrets)]
    while replies[-1].more:
        following = ReadLogsRequest(after_cursor=replies[-1].cursor)
        replies.append(await read_logs(store, selection, following, secrets))
    return replies


async def chunks_of(store, *arguments, **options):
    replies = await replies_of(store, *arguments, **options)
    return [chunk for reply in replies for chunk in reply.chunks]


async def text_of(store, *arguments, **options):
    return b"".join(chunk.data for chunk in await chunks_of(store, *arguments, **options))


def assert_is_cut_from(written, chunks):
    """Check that each chunk is where the cuts before it say, and that both ends are kept."""
    offset = 0
    for chunk in chunks:
        if chunk.cut_bytes:
            assert chunk.data == cut_mark(chunk.cut_bytes) and chunk.stderr
        else:
            assert chunk.data == written[offset : offset + len(chunk.data)]
        offset += chunk.cut_bytes or len(chunk.data)
    assert offset == len(written)
    assert [bool(chunk.cut_bytes) for chunk in (chunks[0], chunks[-1])] == [False, False]
    assert any(chunk.cut_bytes for chunk in chunks)


async def test_a_command_keeps_its_start_and_end_as_the_budget_shrinks(store):
    written = numbered(0, 200_000)
    for offset in range(0, len(written), 15_000):
        await write_output(store, "job", written[offset : offset + 15_000], False, 3 * MIB)
    for budget_bytes in (MIB, 128 * KIB):
        await logs.fit_output(store, budget_bytes)
        assert await logs.output_bytes(store) <= budget_bytes
        assert_is_cut_from(written, chunks := await chunks_of(store, "job"))
    streamed = await read_output(store, "job", "")
    assert b"".join(each.data for each in streamed) == b"".join(each.data for each in chunks)


async def test_the_output_that_was_written_longest_ago_makes_room(store):
    for job in ("a", "b", "a", "c"):
        await write_output(store, job, b"x" * 10_000, stderr=False, budget_bytes=40_000)
    kept = [[chunk.data for chunk in await read_output(store, job, "")] for job in "abc"]
    assert kept == [[b"x" * 10_000] * 2, [cut_mark(10_000)], [b"x" * 10_000]]


async def test_floods_take_room_from_each_other_and_not_from_a_quiet_job(store):
    await write_output(store, "quiet", b"kept\n", False)
    written = numbered(0, 40_000)
    for job in "abcde":
        for offset in range(0, len(written), 15_000):
            await write_output(store, job, written[offset : offset + 15_000], False, MIB)
    assert await logs.output_bytes(store) <= MIB
    assert await text_of(store, "quiet") == b"kept\n"
    for job in "abcde":
        assert_is_cut_from(written, await chunks_of(store, job))


async def test_an_old_job_keeps_its_ends_while_later_ones_have_middles_to_lose(store):
    budget_bytes, written = 16 * MIB, numbered(0, 8000)
    entries = [(written[at : at + 3000], 3000) for at in range(0, len(written), 3000)]

    async def run_job(job):
        write = logs.LogWrite(job, job, [job], MIB, entries, 0, "o")
        await write_logs(store, [write], budget_bytes)

    # Each has less than 1/128 of the budget, and together they have nearly twice the budget.
    for number in range(250):
        await run_job(f"job{number}")
    assert await logs.output_bytes(store) <= budget_bytes
    assert_is_cut_from(written, await chunks_of(store, "job0"))
    assert await text_of(store, "job249") == written

    await run_job("job0")
    await logs.fit_output(store, MIB)
    assert await logs.output_bytes(store) <= MIB
    assert await text_of(store, "job1") == cut_mark(len(written))
    assert_is_cut_from(written * 2, await chunks_of(store, "job0"))
    for number in range(250):
        await logs.delete_output(store, f"job{number}")
    assert await store.redis.command("HGET", store.key("output-sizes"), "trimmed_bytes") == b"0"


async def test_a_task_is_told_only_of_the_cuts_that_may_have_had_its_lines(store, tmp_path):
    keeper, log = keeper_of(store, tmp_path), worker(1, max_bytes=100 * KIB)
    for number in range(100):
        keeper.add(log, OutputPiece(numbered(0, 500), task_id=task_id(number)))
    await keeper.flush()
    (reply,) = await replies_of(store, task=task_id(50))
    assert not reply.chunks and reply.other_cut_bytes > 600 * KIB


async def test_output_of_the_first_release_is_read_and_cut(store):
    stream, written = store.key("output:old"), numbered(0, 30_000)
    for offset in range(0, len(written), 15_000):
        await store.redis.command("XADD", stream, "*", "o", written[offset : offset + 15_000])
    size = 4096 + len(written)
    await store.redis.command("HSET", store.key("output-sizes"), stream, size, "", size)
    await store.redis.command("ZADD", store.key("outputs"), 1, stream)
    assert await text_of(store, "old") == written
    await write_output(store, "new", b"new\n", False, 128 * KIB)
    assert_is_cut_from(written, await chunks_of(store, "old"))
    await write_output(store, "old", b"more\n", False, 128 * KIB)
    assert_is_cut_from(written + b"more\n", await chunks_of(store, "old"))


async def test_workers_are_merged_in_order_across_pages_and_from_any_tail(store, tmp_path):
    keeper, workers, written = keeper_of(store, tmp_path), list(map(worker, range(1, 8))), b""
    for turn in range(60):
        lines = numbered(len(written) // 15, 1 if turn % 3 else 10_000)
        keeper.add(workers[turn % 7], OutputPiece(lines))
        await keeper.flush()
        written += lines
    assert len(await replies_of(store)) > 2
    assert await text_of(store) == written
    for count in (0, 1, 3, 150_000, 10**6):
        assert await text_of(store, tail_lines=count) == (written[-15 * count :] if count else b"")
    (reply,) = await replies_of(store, tail_lines=0)
    keeper.add(workers[0], OutputPiece(b"later\n"))
    await keeper.flush()
    assert await text_of(store, after_cursor=reply.cursor) == b"later\n"


async def test_a_flood_is_cut_on_its_node_and_in_redis_and_spares_a_quiet_worker(store, tmp_path):
    keeper, loud, quiet = keeper_of(store, tmp_path), worker(1, max_bytes=MIB), worker(2)
    block = numbered(0, 4000)
    for turn in range(1500):
        keeper.add(loud, OutputPiece(block, task_id=task_id(1)))
        if turn % 700 == 0:
            keeper.add(quiet, OutputPiece(b"quiet\n"))
            await keeper.flush()
    await keeper.flush()
    chunks = await chunks_of(store)
    assert b"".join(each.data for each in chunks if each.pid == 2) == b"quiet\n" * 3
    assert_is_cut_from(block * 1500, [each for each in chunks if each.pid == 1])
    assert_is_cut_from(block * 1500, await chunks_of(store, task=task_id(1)))
    (reply,) = await replies_of(store, task=task_id(2))
    assert not reply.chunks and not reply.other_cut_bytes
    assert await logs.output_bytes(store) < MIB + 16 * KIB


async def test_thousands_of_short_workers_stay_within_their_jobs_share(store, tmp_path):
    keeper = keeper_of(store, tmp_path, 3 * MIB)
    keeper.add(worker(1, "other"), OutputPiece(b"kept\n"))
    for pid in range(1, 2001):
        keeper.add(worker(pid), OutputPiece(numbered(pid, 1), task_id=task_id(pid)))
    running = asyncio.create_task(keeper.run())
    while not (await text_of(store)).endswith(numbered(2000, 1)):
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    assert_is_cut_from(numbered(1, 2000), await chunks_of(store))
    assert await logs.output_bytes(store) < MIB + 16 * KIB
    assert await store.redis.command("DBSIZE") < 500
    await logs.delete_output(store, "job")
    assert await text_of(store) == b"" and await text_of(store, "workers:other") == b"kept\n"
    await logs.delete_output(store, "other")
    assert await logs.output_bytes(store) == 0
    assert not await store.redis.command("KEYS", store.key("output*:*"))


async def test_a_write_whose_answer_was_lost_is_stored_once(store, tmp_path):
    failures = [Unavailable("Redis does not answer")]

    async def write(writes):
        await write_logs(store, writes)
        if failures:
            raise failures.pop()

    keeper, log = LogKeeper(write, tmp_path), worker(1)
    for line in (b"one\n", b"two\n"):
        keeper.add(log, OutputPiece(line))
        await keeper.flush()
    assert await text_of(store) == b"one\ntwo\n"


async def test_an_expired_log_gives_its_room_back(store):
    await write_output(store, "old", b"x" * 10_000, False)
    await store.redis.command("DEL", store.key("output:old"))
    await write_output(store, "new", b"x", False)
    assert await logs.output_bytes(store) < 10_000


async def test_a_drivers_traceback_comes_last_and_once(store):
    await write_output(store, "job", b"one\ntwo\n", False)
    options = {"subject": "job", "traceback": "Traceback\nValueError"}
    assert await text_of(store, tail_lines=3, **options) == b"two\nTraceback\nValueError\n"
    (reply,) = await replies_of(store, **options)
    assert [each.stderr for each in reply.chunks] == [False, True]
    assert await text_of(store, after_cursor=reply.cursor, **options) == b""


@pytest.mark.parametrize("parts", ["012345 6789ab", "012 3456789ab", "0123 4567 89ab"])
async def test_a_secret_is_hidden_even_if_cursors_split_it(store, parts):
    shown, cursor = b"", ""
    for part in f"key={parts}\n".split(" "):
        await write_output(store, "job", part.encode(), False)
        (reply,) = await replies_of(store, "job", secrets=["0123456789ab"], after_cursor=cursor)
        shown, cursor = shown + reply.chunks[0].data, reply.cursor
    assert shown == b"key=************\n"
