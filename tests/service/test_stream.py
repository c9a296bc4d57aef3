import asyncio
import re

from skerry.job import JobState
from skerry_service.api.stream import event_frames
from skerry_service.feed import Feed
from skerry_service.store import Store, open_database
from tests.service.records import reports, started, step


def read(tmp_path, meanwhile, after=0):
    """What a stream says when things happen while its reader is busy with the first frames."""

    async def main(store, feed):
        job_id = started(store)
        frames = event_frames(store, feed, job_id, after)
        text = await anext(frames)
        meanwhile(store, feed, job_id)
        async with asyncio.timeout(30):
            return (text + b"".join([frame async for frame in frames])).decode()

    with open_database(f"sqlite:///{tmp_path}/skerry.db") as database:
        feed = Feed()
        return asyncio.run(main(Store(database.engine, feed.publish), feed))


def test_a_reader_that_falls_far_behind_misses_nothing(tmp_path):
    def flood(store, feed, job_id):
        store.relay(job_id, 1, reports([(number + 1, step(number)) for number in range(1, 2501)]))
        store.head_for(job_id, JobState.CANCELLED)
        store.settle(job_id)

    text = read(tmp_path, flood, after=2)
    assert re.findall(r"^id: (\d+)$", text, re.MULTILINE) == [str(n) for n in range(3, 2506)]
    assert re.search(
        r'\n\nevent: end\ndata: \{"time":"[^"]+","type":"end","state":"cancelled"', text
    )


def test_a_shutdown_closes_a_stream_without_saying_that_the_job_ended(tmp_path):
    text = read(tmp_path, lambda store, feed, job_id: feed.close())
    assert "id: 4\n" in text and "event: end" not in text
