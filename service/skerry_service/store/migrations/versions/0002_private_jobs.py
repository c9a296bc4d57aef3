"""Private jobs, uploads with several owners, viewers, and caps on priority."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_NAMED = re.compile(r"(?:(?<=preempted by )|(?<=kept for ))job-[0-9a-f]{10}")
_JOBS = sa.table(
    "jobs",
    *map(sa.column, ("number", "id", "owner", "reason", "next_reason", "preempted")),
    sa.column("spec", sa.JSON),
)
_EVENTS = sa.table("events", *map(sa.column, ("job", "seq", "type", "json")))


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false())
    )
    _make_jobs_private()

    op.add_column(
        "tokens", sa.Column("viewer", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("tokens", sa.Column("max_priority", sa.Integer))
    op.execute("UPDATE tokens SET max_priority = 0 WHERE NOT admin")

    with op.batch_alter_table("uploads") as uploads:
        uploads.drop_constraint("pk_uploads", type_="primary")
        uploads.create_primary_key("pk_uploads", ["sha256", "owner"])
    # Only the first sender was noted. Whoever has a job on a file must still be able to resume it.
    op.execute(
        "INSERT INTO uploads (sha256, owner) "
        "SELECT uploads.sha256, jobs.owner FROM uploads "
        "JOIN job_uploads ON job_uploads.sha256 = uploads.sha256 "
        "JOIN jobs ON jobs.number = job_uploads.job "
        "EXCEPT SELECT sha256, owner FROM uploads"
    )


def _make_jobs_private() -> None:
    """The queue's reasons named other owners' jobs, so those names go too."""
    connection, jobs, events = op.get_bind(), _JOBS.c, _EVENTS.c
    owners = {row.id: row.owner for row in connection.execute(sa.select(jobs.id, jobs.owner))}

    def unnamed(text: str, owner: str) -> str:
        return _NAMED.sub(
            lambda id_: id_[0] if owners.get(id_[0]) == owner else "another job", text
        )

    for number in connection.scalars(sa.select(jobs.number)).all():
        job = connection.execute(sa.select(_JOBS).where(jobs.number == number)).one()
        texts = {name: getattr(job, name) for name in ("reason", "next_reason", "preempted")}
        values = {name: unnamed(text, job.owner) for name, text in texts.items() if text}
        changed = sa.update(_JOBS).where(jobs.number == number)
        connection.execute(changed.values(spec=job.spec | {"visibility": "private"}, **values))

    naming = sa.select(_EVENTS, jobs.owner).join(_JOBS, jobs.number == events.job)
    naming = naming.where(events.type == "state", events.json.like("%job-%"))
    for event in connection.execute(naming).all():
        changed = sa.update(_EVENTS).where(events.job == event.job, events.seq == event.seq)
        connection.execute(changed.values(json=unnamed(event.json, event.owner)))
