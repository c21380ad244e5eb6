"""The keys, the login, and requests that a page of another site makes a browser send."""

import time
from unittest.mock import patch

import pytest

from mindrec.console.logins import COOKIE, LOGIN_SECONDS
from mindrec.console.routes import PAGES
from tests.console.conftest import Page

KEYS = {"api_key": "site", "admin_key": "the admin's key"}
LOGIN = {"admin_key": KEYS["admin_key"]}
ADMIN_REQUESTS = [
    ("PUT", "/placements/home", {"settings": {}}),
    ("POST", "/placements/home/undo", {"based_on": 1}),
    ("DELETE", "/placements/home?based_on=9", None),
    ("GET", "/versions", None),
    ("POST", "/rollback/", {"to": 1}),
    ("GET", "/set-aside", None),
    ("POST", "/set-aside/release", {}),
    ("POST", "/set-aside/drop", {}),
]
OTHER_SITES = [
    {"Sec-Fetch-Site": "cross-site", "Origin": "https://other.test"},
    {"Sec-Fetch-Site": "same-site", "Origin": "http://testserver:81"},
    {"Origin": "http://testserver.other.test"},
    {"Origin": "null"},
]


def test_only_the_admins_key_changes_placements_and_rolls_back(folder, open_server):
    client = open_server(folder, "--console", **KEYS)
    for method, path, body in ADMIN_REQUESTS:
        statuses = [
            client.request(method, path, json=body, headers={"X-API-Key": key}).status_code
            for key in ("", *KEYS.values())
        ]
        assert statuses == [401, 403, 409 if method == "DELETE" else 200], path
    for key in KEYS.values():
        assert client.get("/placements", headers={"X-API-Key": key}).status_code == 200
    for path in PAGES:
        page = Page(client.get(f"/console{path}", headers={"X-API-Key": "site"}), 401)
        assert "Admin key" in page.text
    assert (
        "not the admin key" in Page(client.post("/console", data={"admin_key": "site"}), 401).text
    )
    assert not client.cookies


@pytest.mark.parametrize("flag", ["--console", "--set-placements"])
def test_the_sites_key_is_not_the_admins_by_default(cli, monkeypatch, tmp_path, flag):
    monkeypatch.setenv("MINDREC_API_KEY", "site")
    monkeypatch.delenv("MINDREC_ADMIN_KEY", raising=False)
    status, _, error = cli("serve", "--model", tmp_path, flag)
    assert (status, "set MINDREC_ADMIN_KEY" in error) == (2, True)


def test_a_login_holds_on_every_server_until_it_ends(folder, open_server):
    first, second = (open_server(folder, "--console", **KEYS) for _ in range(2))
    rekeyed = open_server(folder, "--console", admin_key="another")
    response = first.post("/console/try?who=1", data=LOGIN, follow_redirects=False)
    assert response.headers["location"] == "/console/try?who=1"
    cookie = response.headers["set-cookie"]
    assert [flag in cookie for flag in ("HttpOnly", "SameSite=lax", "Secure")] == [
        True,
        True,
        False,
    ]
    assert "admin" not in cookie
    copied = {"Cookie": f"{COOKIE}={first.cookies[COOKIE]}"}
    assert second.get("/console", headers=copied).status_code == 200
    assert second.get("/versions", headers=copied).status_code == 401
    assert rekeyed.get("/console", headers=copied).status_code == 401
    forged = {"Cookie": copied["Cookie"].replace("=", "=0", 1)}
    assert second.get("/console", headers=forged).status_code == 401
    with patch("time.time", return_value=time.time() + LOGIN_SECONDS + 5):
        assert second.get("/console", headers=copied).status_code == 401

    assert first.post("/console/logout").status_code == 401
    assert not first.cookies
    assert second.get("/console", headers=copied).status_code == 401


def test_a_login_leads_to_no_other_site_and_is_secure_behind_tls(folder, open_server):
    client = open_server(folder, "--console", **KEYS)
    proxied = {"Origin": "https://shop.test", "Sec-Fetch-Site": "same-origin", "Host": "10.0.0.1"}
    for path in ("/console?next=//other.test", "/console//other.test", "/console/%5Cother.test"):
        response = client.post(path, data=LOGIN, headers=proxied, follow_redirects=False)
        assert response.headers["location"].startswith("/console")
        assert "Secure" in response.headers["set-cookie"]


def test_a_form_outlasts_its_login(folder, open_server):
    client = open_server(folder, "--console", **KEYS)
    typed = {"name": "home", "k": "7", "do": "save"}
    login = Page(client.post("/console/new-placement", data=typed), 401)
    kept = {each["name"]: each["value"] for _, each in login.tags if each.get("type") == "hidden"}
    assert kept == typed
    assert "Saved" in Page(client.post("/console/new-placement", data=kept | LOGIN)).text


@pytest.mark.parametrize("keys", [{}, KEYS])
def test_another_sites_page_can_change_nothing(folder, open_server, keys):
    client = open_server(folder, "--console", "--events", "--set-items", **keys)
    client.post("/console", data=LOGIN)
    form = {"name": "home", "do": "save"}
    for headers in OTHER_SITES:
        for path in ("/console/new-placement", "/console", "/console/logout"):
            assert client.post(path, data=form | LOGIN, headers=headers).status_code == 403
        for path in ("/events", "/items", "/rollback", "/set-aside/drop", "/placements/home/undo"):
            response = client.post(path, content="{}", headers=headers)
            assert response.status_code == (401 if keys else 403)
    linked = client.get("/console/placements", headers=OTHER_SITES[0])
    assert "No placements yet" in Page(linked).text
    assert "default-src 'none'" in linked.headers["content-security-policy"]
    assert "unsafe" not in linked.headers["content-security-policy"]
    own_pages = [
        {"Origin": "http://testserver"},
        {"Origin": "http://shop.test", "X-Forwarded-Host": "shop.test"},
    ]
    for headers in own_pages:
        assert client.post("/console/new-placement", headers=headers).status_code == 200


def test_without_a_key_a_strangers_name_for_this_machine_is_refused(folder, open_server):
    keyless = open_server(folder, "--console")
    guarded = open_server(folder, "--console", "--no-key")
    for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "shop.localhost", "mindrec:8000"):
        assert keyless.get("/console/placements", headers={"Host": host}).status_code == 200
    for host in ("other.test:8000", "127.0.0.1.other.test", "localhost.other.test", "other.test."):
        rebound = {"Host": host, "Origin": f"http://{host}"}
        for path in ("/console", "/versions", "/placements", "/metrics"):
            assert keyless.get(path, headers=rebound).status_code == 403
        assert keyless.post("/recommend", json={"user": 1}, headers=rebound).status_code == 403
        assert "details" not in keyless.get("/health", headers=rebound).json()
        assert guarded.get("/console", headers=rebound).status_code == 403
    through_a_proxy = {"Host": "api.shop.test", **OTHER_SITES[0]}
    assert guarded.post("/recommend", json={"user": 1}, headers=through_a_proxy).status_code == 200
    assert guarded.post("/events", content="{}", headers=through_a_proxy).status_code == 403


def test_the_console_and_its_routes_are_off_unless_asked_for(folder, open_server):
    client = open_server(folder)
    assert {client.get(path).status_code for path in ("/", "/console", "/versions")} == {404}
    assert client.post("/rollback", json={}).status_code == 404
