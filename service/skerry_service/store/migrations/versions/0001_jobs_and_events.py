"""Jobs, their events, uploads and tokens."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("first_spec", sa.JSON),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("next_state", sa.String(16)),
        sa.Column("next_reason", sa.Text),
        sa.Column("saving", sa.Boolean, nullable=False),
        sa.Column("launching", sa.JSON),
        sa.Column("supervisor", sa.Integer),
        sa.Column("before_outage", sa.JSON),
        sa.Column("cause", sa.JSON),
        sa.Column("preempted", sa.Text),
        sa.Column("restarts", sa.Integer, nullable=False),
        sa.Column("dataset", sa.JSON),
        sa.Column("plan", sa.JSON),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("steps", sa.BigInteger),
        sa.Column("furthest", sa.BigInteger, nullable=False),
        sa.Column("evaluated", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("workers", sa.JSON, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("overtaken", sa.Integer, nullable=False),
        sa.Column("last_seq", sa.BigInteger, nullable=False),
        sa.Column("relayed", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("started_at", sa.DateTime),
        sa.Column("finished_at", sa.DateTime),
        sa.PrimaryKeyConstraint("number", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
        sa.UniqueConstraint("idempotency_key", "owner", name="uq_jobs_idempotency_key"),
        sa.Index("ix_jobs_state", "state", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "identity",
        sa.Column("name", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_identity"),
    )
    op.create_table(
        "events",
        sa.Column("job", sa.Integer, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("step", sa.BigInteger),
        sa.Column("json", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("job", "seq", name="pk_events"),
        sa.ForeignKeyConstraint(["job"], ["jobs.number"], "fk_events_job", ondelete="CASCADE"),
        sa.Index("ix_events_step", "job", "step", "seq"),
    )
    op.create_table(
        "job_uploads",
        sa.Column("job", sa.Integer, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("job", "sha256", name="pk_job_uploads"),
        sa.ForeignKeyConstraint(["job"], ["jobs.number"], "fk_job_uploads_job", ondelete="CASCADE"),
        sa.Index("ix_job_uploads_sha256", "sha256"),
    )
    op.create_table(
        "uploads",
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_uploads"),
    )
    op.create_table(
        "tokens",
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_tokens"),
        sa.UniqueConstraint("name", name="uq_tokens_name"),
    )
