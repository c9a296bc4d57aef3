import pytest

from skerry.cli import main
from skerry_service.api.sign_in import LIFETIME_S, MAX_CODES, Codes


@pytest.fixture
def skerry_web(stage, monkeypatch, capsys):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "BROWSER":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SKERRY_URL", stage.url)
    monkeypatch.setenv("SKERRY_TOKEN", stage.token)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["web", *arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def test_a_code_works_once_and_not_for_long():
    now = [0]
    codes = Codes(lambda: now[0])
    other, oldest, *rest = codes.issue("b"), *(codes.issue("a") for _ in range(MAX_CODES + 1))
    assert [codes.redeem(code) for code in (other, other, oldest, rest[0])] == [
        "b",
        None,
        None,
        "a",
    ]
    now[0] = LIFETIME_S
    assert codes.redeem(rest[1]) is None


def test_skerry_web_prints_a_link_without_the_token_or_opens_it(skerry_web, stage, monkeypatch):
    job_id, opened = stage.run(), []
    monkeypatch.setattr("webbrowser.open", lambda link: opened.append(link) or True)
    status, link, _ = skerry_web(job_id)
    assert status == 0 and link.startswith(f"{stage.url}/#/jobs/{job_id}?sign-in=")
    assert stage.token not in link and not opened

    monkeypatch.setenv("DISPLAY", ":0")
    assert skerry_web("--no-browser")[1].startswith(stage.url) and not opened
    assert skerry_web()[:2] == (0, "") and opened[0].startswith(f"{stage.url}/#/?sign-in=")
    status, _, complaint = skerry_web("job-0")
    assert status == 2 and "There is no job 'job-0'" in complaint


def test_the_page_needs_no_token_and_has_a_strict_policy(api):
    del api.headers["Authorization"]
    for path in "/", "/static/index.html", "/static/js/main.js":
        policy = api.get(path).raise_for_status().headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    assert api.post("/v1/sign-ins").status_code == api.post("/sign-in").status_code == 401


@pytest.mark.parametrize("path", ["/static/%2e%2e/page.py", "/static/js", "/static/a%00b"])
def test_only_the_pages_files_are_served(api, path):
    assert api.get(path).status_code == 404
