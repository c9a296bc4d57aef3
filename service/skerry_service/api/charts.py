"""What the web page draws."""

from fastapi import APIRouter

router = APIRouter()
