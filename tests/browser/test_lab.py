"""The widget's main workflow and each entry point of the extension, in JupyterLab."""

import re
from contextlib import suppress

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect

import workbench as wb

pytestmark = [pytest.mark.browser, pytest.mark.hub]


def run_palette_command(page, command):
    for _ in range(10):  # a notebook that is still opening can close the palette
        with suppress(PlaywrightTimeout):
            page.keyboard.press("ControlOrMeta+Shift+C")
            page.locator(".lm-CommandPalette-input").fill(command, timeout=5000)
            return page.locator(".lm-CommandPalette-item", has_text=command).first.click(
                timeout=5000
            )
    pytest.fail(f"the palette has no command {command!r}")


def test_widget_benchmarks_model_and_opens_from_every_entry_point(serve, new_page, tmp_path):
    model_directory = tmp_path / "work/it's int8"
    wb.save(wb.quantize(wb.example("text encoder")[0]), model_directory)
    server, page = serve("lab"), new_page()
    assert {server.get_status(path) for path in ("/api/contents", "/int8-workbench/state")} == {403}
    page.goto(server.printed_address)
    bench = page.locator(".workbench:visible").first
    bench.get_by_alt_text(re.compile("Channel ranges")).wait_for()
    page.screenshot(path=tmp_path / "ranges.png")

    bench.get_by_role("tab", name="Smoothing").click()
    bench.get_by_role("slider").focus()
    page.keyboard.press("ArrowRight")
    bench.get_by_alt_text(re.compile(r"Smoothing of .* at alpha 0\.55")).wait_for()
    page.screenshot(path=tmp_path / "smoothing.png")

    bench.get_by_role("button", name="Quantize").click()
    bench.get_by_role("cell", name="torch.ao").wait_for()
    expect(bench.get_by_role("button", name="Quantize")).to_be_enabled()
    expect(bench).to_contain_text(re.compile(r"\d\d\.\d dBfrom float"))
    page.screenshot(path=tmp_path / "benchmark.png")
    for tab, text in (
        ("Layers", "own dB"),
        ("Error", "(output)"),
        ("Time", "fell back"),
        ("Runs", "Copy as Python"),
    ):
        bench.get_by_role("tab", name=tab).click()
        expect(bench.get_by_text(text).first).to_be_visible()
        page.screenshot(path=tmp_path / f"{tab.lower()}.png")

    page.keyboard.press("ControlOrMeta+Shift+L")
    page.locator(".jp-LauncherCard:visible", has_text="int8 workbench").click()
    expect(bench.get_by_text("Copy as Python")).to_be_visible()

    page.locator(".jp-DirListing-item", has_text=model_directory.name).click(button="right")
    page.get_by_role("menuitem", name="Open in Workbench").click()
    expect(bench).to_contain_text("int8 already")
    expect(bench.get_by_role("button", name="Quantize")).to_be_enabled()

    run_palette_command(page, "Use Theme: JupyterLab Dark")
    page.locator("#jupyterlab-splash").wait_for(state="detached")
    run_palette_command(page, "Show int8 engines and runs")
    panel = page.locator("#int8-workbench-panel")
    expect(panel).to_contain_text("reference")
    page.screenshot(path=tmp_path / "dark.png")
    panel.get_by_role("button", name="MiniLM").click()
    expect(page.locator(".cm-content", has_text="wb.QConfig.from_json")).to_be_visible()
    run_palette_command(page, "Open the int8 workbench")
    expect(bench.get_by_text("Copy as Python")).to_be_visible()
