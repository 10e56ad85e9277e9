"""The Voila dashboard in a visitor's browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.hub, pytest.mark.extended]
VISITOR_COUNT = 4


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_visitors_have_isolated_results_and_restricted_file_access(serve, new_page, tmp_path):
    server = serve("dashboard")
    (tmp_path / "work/photo.png").touch()
    assert {server.get_status(path) for path in ("/", "/?token=wrong")} == {302}
    assert server.get_status("/voila/files/photo.png") in (403, 404)

    pages = [new_page() for _ in range(VISITOR_COUNT)]
    for page in pages:
        page.goto(server.printed_address, wait_until="commit")
    for index, page in enumerate(pages):
        page.get_by_alt_text(re.compile("Channel ranges")).wait_for()
        page.get_by_label("Example").select_option("recommender")
        page.get_by_label("Qconfig").select_option(index=index)
    for page in pages:
        click_button(page, "Quantize")
    first_page = pages[0]
    for page in pages:
        page.get_by_role("cell", name="float32", exact=True).wait_for()
        expect(page.get_by_role("button", name="Quantize")).to_be_enabled()
        page.get_by_role("tab", name="Runs").click()
        expect(page.get_by_text("1 run, newest first.")).to_be_visible()
        selected_qconfig = page.get_by_label("Qconfig").input_value()
        expect(page.get_by_role("cell", name=selected_qconfig, exact=True)).to_be_visible()
    assert not (tmp_path / "runs").exists()

    first_page.get_by_role("tab", name="Benchmark").click()
    first_page.screenshot(path=tmp_path / "dashboard.png")
    np.savez(upload := tmp_path / "<img src=x>.npz", np.ones(3), np.ones(4))
    first_page.get_by_label("Data").select_option("an upload")
    with first_page.expect_file_chooser() as chooser:
        first_page.get_by_role("button", name="Up to 8 MB").click()
    chooser.value.set_files(upload)
    first_page.get_by_role("button", name="(1)").wait_for()
    click_button(first_page, "Load")
    expect(first_page.get_by_role("alert")).to_contain_text("Cannot read <img src=x>.npz")
    first_page.get_by_label("Model").fill(str(tmp_path))
    click_button(first_page, "Load")
    expect(first_page.get_by_role("alert")).to_contain_text("outside this dashboard's folder")
