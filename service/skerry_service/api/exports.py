"""A job's metrics as files."""

from fastapi import APIRouter

router = APIRouter()
