"""Tests the reading of Ray's task events, on replies in each recorded version's own schema."""

import pytest

from lease_reaper.raycluster import task_record
from tests.recorded.schemas import message_types

CALL = "TaskInfoGcsService/GetTaskEvents"


class Gcs:
    """Answers with `rows`, or with `failed` if it is asked for the failed tasks."""

    def __init__(self, version):
        self.request, self.reply = message_types(version, CALL)
        self.rows, self.failed, self.truncated = [], [], 0

    def row(self, state, seconds, error=None):
        """The events of a task that has come into its last state at that time."""
        row = self.reply().events_by_task.add()
        updates, nanoseconds = row.state_updates, int(seconds * 1e9)
        if hasattr(updates, "state_ts_ns"):
            states = updates.DESCRIPTOR.file.pool.FindEnumTypeByName("ray.rpc.TaskStatus")
            updates.state_ts_ns[states.values_by_name[state].number] = nanoseconds
        else:
            setattr(updates, f"{state.lower()}_ts", nanoseconds)
        if error:
            updates.error_info.error_type = error
        return row

    async def request_fields(self, _, inside):
        return set(self.request.DESCRIPTOR.fields_by_name[inside].message_type.fields_by_name)

    async def read_table(self, _, read, **fields):
        self.request(**fields)
        rows = self.failed if "state_filters" in fields["filters"] else self.rows
        return read(self.reply(events_by_task=rows, num_truncated=self.truncated))


@pytest.fixture(params=["2.9.3", "2.40.0", "2.61.0"])
def gcs(request):
    return Gcs(request.param)


async def test_the_latest_task_is_first_and_only_its_caller_can_record_its_end(gcs):
    gcs.rows = [
        gcs.row("FINISHED", 1),
        gcs.row("FAILED", 2, "TASK_EXECUTION_EXCEPTION"),
        gcs.row("FAILED", 3, "WORKER_DIED"),
        gcs.row("RUNNING", 4),
    ]
    record = await task_record.read_task_record(gcs, None)
    found = [(task.changed, task.has_ended) for task in record.tasks]
    assert (found, record.reaches_back_to) == ([(4, False), (3, False), (2, True), (1, True)], 0)


async def test_the_record_of_an_actor_has_no_other_task(gcs):
    gcs.rows = [gcs.row("FINISHED", 1), gcs.row("RUNNING", 2)]
    gcs.rows[0].task_info.actor_id = bytes.fromhex("ab" * 16)
    assert [x.changed for x in (await task_record.read_task_record(gcs, "ab" * 16)).tasks] == [1]


async def test_a_record_that_is_cut_short_reaches_back_only_to_its_earliest_finished_task(gcs):
    gcs.rows = [gcs.row("FINISHED", 9), gcs.row("FINISHED", 5), gcs.row("RUNNING", 1)]
    gcs.truncated = 1
    assert (await task_record.read_task_record(gcs, None)).reaches_back_to == 5


async def test_the_failed_tasks_are_asked_for_if_the_finished_ones_fill_the_reply(monkeypatch):
    monkeypatch.setattr(task_record, "MOST_RECORDED_TASKS", 1)
    gcs = Gcs("2.61.0")
    gcs.rows, gcs.failed = [gcs.row("FINISHED", 5)], [gcs.row("FAILED", 7)]
    assert [x.changed for x in (await task_record.read_task_record(gcs, None)).tasks] == [7, 5]
