"""Jobs, their events, and tokens, in SQLite or PostgreSQL."""

from skerry_service.store.database import open_database
from skerry_service.store.jobs import Store
from skerry_service.store.journal import StoredEvent
from skerry_service.store.tables import Job

__all__ = ["Job", "Store", "StoredEvent", "open_database"]
