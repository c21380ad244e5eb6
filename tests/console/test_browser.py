"""Each page in a real browser, against one real server with two workers."""

import copy
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.conftest import ODD_ID, ODD_TITLE, set_aside

# Without these, Chromium calls its maker's hosts.
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
]
NARROW = {"width": 360, "height": 740}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("MINDREC_TESTS_NEED_BROWSER") else pytest.skip
        give_up("needs chromium on PATH, as from Debian's package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def site(browser, console_shop, server_process, tmp_path_factory):
    """The API client of a server whose folder has two versions and some set-aside events."""
    folder = tmp_path_factory.mktemp("console") / "model"
    model = copy.copy(console_shop)
    model.set_placement("sale", {"k": 4, "where": "stock>0"}).save(folder)
    model.learn_held_out().save(folder)
    set_aside(folder, model, "crawler")
    flags = "--console", "--events", "--set-items", "--record-lists", "--workers", 2
    with server_process(folder, *flags) as (client, _):
        yield client


@pytest.fixture(scope="module")
def logged_in(browser, site):
    context = browser.new_context(base_url=str(site.base_url), timezone_id="Europe/Berlin")
    page = context.new_page()
    page.goto("/")
    expect(page.get_by_label("Admin key")).to_be_focused()
    page.keyboard.type("open")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    return page


@pytest.fixture
def page(logged_in):
    """After the test, its last page must fit a phone, with no error and no unlabelled field."""
    problems = []

    def note(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    logged_in.set_viewport_size({"width": 1280, "height": 900})
    logged_in.on("pageerror", lambda error: problems.append(error))
    logged_in.on("console", note)
    yield logged_in
    assert problems == []
    assert logged_in.evaluate("window.ran") is None
    unlabelled = "all => all.filter(e => !e.labels.length && !e.ariaLabel).map(e => e.name)"
    fields = logged_in.locator("input:not([type=hidden]), select, textarea")
    assert fields.evaluate_all(unlabelled) == []
    logged_in.set_viewport_size(NARROW)
    assert logged_in.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


def choose(page, text, title):
    """Types into the search box that has the focus, and takes its first suggestion by keyboard."""
    page.keyboard.type(text)
    expect(page.get_by_role("listbox").get_by_role("option").first).to_contain_text(title)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")


def test_the_overview(page, site):
    page.goto("/console")
    expect(page.get_by_text("3 events looked suspicious")).to_be_visible()
    page.get_by_text("Drop them…").press("Enter")
    page.get_by_role("button", name="Drop the events").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("deleted 3")
    page.get_by_text("Roll back to version 1…").click()
    page.get_by_role("button", name="Serve version 1").click()
    expect(page.get_by_role("status")).to_contain_text("Version 1 serves now")


def test_trying_it(page, site):
    picture = str(site.base_url.copy_with(host="localhost", path="/console/static/icon.svg"))
    site.post("/items", json={"items": [{"item_id": 61, "image": picture}]}).raise_for_status()

    def shows_the_picture():
        page.goto("/console/try?click.text=fish+61")
        return page.locator("#found img").count()

    assert any(shows_the_picture() for _ in range(200))
    expect(page.locator("#found img")).not_to_have_js_property("naturalWidth", 0)
    page.locator("#found").get_by_role("link").click()
    expect(page.get_by_role("heading", name="Similar to Fish no. 61")).to_be_visible()

    page.get_by_label("Find a product").focus()
    choose(page, "mug", ODD_TITLE)
    expect(page.get_by_role("heading", name=f"Similar to {ODD_TITLE}")).to_be_visible()
    page.get_by_label("The product that you miss").focus()
    choose(page, "61 fish", "Fish no. 61")
    expect(page.get_by_role("status")).to_contain_text("It is in their history")
    listed = site.post(
        "/recommend", json={"history": [61, ODD_ID], "k": 12, "attributes": ["title"]}
    )
    expect(page.locator("#list b")).to_have_text([each["title"] for each in listed.json()["items"]])


def test_a_placement(page, site):
    page.goto("/console/placements")
    page.get_by_role("link", name="New placement").click()
    page.get_by_role("textbox", name="Name").fill("home")
    page.get_by_role("button", name="Pin a product").press("Enter")
    expect(page.get_by_role("combobox", name="Product", exact=True)).to_be_focused()
    choose(page, "mug", ODD_TITLE)
    expect(page.locator("#after li").first).to_contain_text(ODD_TITLE)
    expect(page.locator("#before")).not_to_contain_text(ODD_TITLE)
    assert site.get("/placements/home").status_code == 404

    page.get_by_text("Only at some times").click()
    page.get_by_label("Ends on").fill("2099-01-08")
    with page.expect_navigation():  # Enter previews, and neither saves nor removes the rule
        page.get_by_label("Position").press("Enter")
    page.get_by_label("Position").fill("0")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#faults")).to_be_focused()
    page.get_by_label("Position").fill("2")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("status")).to_contain_text("Saved")
    rule = {"pin": ODD_ID, "rank": 2, "until": "2099-01-08T00:00+01:00"}
    assert site.get("/placements/home").json()["settings"] == {"k": 12, "rules": [rule]}

    page.get_by_role("button", name="Remove rule 1").click()
    expect(page.get_by_role("button", name="Pin a product")).to_be_focused()
    page.get_by_role("button", name="Save").click()
    page.get_by_text("revision 2").wait_for()
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_label("Position")).to_have_value("2")


def test_the_outcomes(page, site):
    served = site.post("/recommend", json={"user": 1, "placement": "sale"}).json()
    click = {"user": 1, "item": served["items"][0]["item_id"], "list_id": served["list_id"]}
    site.post("/events", json={"events": [click | {"value": 12.5}]}).raise_for_status()

    def has_the_list():
        page.goto("/console/outcomes")
        return page.get_by_role("cell", name="sale").count()

    assert any(has_the_list() for _ in range(200))
    expect(page.locator("#totals").get_by_role("row", name="sale")).to_contain_text("12.500")
    expect(page.get_by_alt_text("Click rate")).not_to_have_js_property("naturalWidth", 0)


def test_a_form_on_another_site_changes_nothing(page, site):
    # To a browser, localhost and 127.0.0.1 are two sites.
    page.goto(str(site.base_url.copy_with(host="localhost", path="/health")))
    target = site.base_url.join("/console/new-placement")
    page.set_content(
        f"<form method=post action='{target}'><input type=hidden name=name value=forged>"
        "<input type=hidden name=admin_key value=open><button name=do value=save>Go</button></form>"
    )
    with page.expect_response(str(target)) as sent:
        page.get_by_role("button").click()
    assert sent.value.status == 403
    assert site.get("/placements/forged").status_code == 404
    page.goto("/console/placements")
