"""Files of a Hugging Face repository at one commit.

The Hub allows few API calls. A commit's files never change, so once they are listed, reading them
takes none: neither to open one nor to check it afterwards.
"""

from typing import Any, NamedTuple


class Pinned(NamedTuple):
    filesystem: Any
    root: str
    """The repository at the commit, as its file system spells it."""
    path: str
    """Within the repository."""


def is_in_repository(uri: str) -> bool:
    """The Hub's buckets have no commits, and are read like any other store."""
    return uri.startswith("hf://") and not uri.startswith("hf://buckets/")


def pin(uri: str) -> Pinned:
    import huggingface_hub as hub  # here, so that ranks start without it

    place = hub.parse_hf_uri(uri)
    try:
        about = hub.HfApi().repo_info(
            place.id,
            repo_type=place.type,
            revision=place.revision,
            timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
        )
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
        raise FileNotFoundError(uri) from error
    prefix = hub.constants.REPO_TYPES_URL_PREFIXES.get(place.type, "")
    # The file system is shared, and with it the listings that it has seen.
    return Pinned(hub.HfFileSystem(), f"{prefix}{place.id}@{about.sha}", place.path_in_repo)


def read_range(uri: str, start: int, stop: int) -> bytes:
    import huggingface_hub as hub

    place = hub.parse_hf_uri(uri)
    url = hub.hf_hub_url(
        place.id, place.path_in_repo, repo_type=place.type, revision=place.revision
    )
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = hub.get_session().get(
        url,
        headers=hub.utils.build_hf_headers() | headers,
        timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        follow_redirects=True,
    )
    hub.hf_raise_for_status(response)
    is_whole = response.status_code == 200  # a mirror may ignore the range
    return bytes(response.content[start:stop] if is_whole else response.content)
