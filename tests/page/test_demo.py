"""Tests `demo --ui`, and with it `ui --address`, on real Ray with the default settings."""

import os
import pty
import subprocess

import pytest
from playwright.sync_api import expect

from tests.page.browser import figure
from tests.support import product


@pytest.mark.ray
@pytest.mark.long
def test_the_demos_page_shows_the_leak_its_evidence_and_its_cure(tab, tmp_path):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*product.COMMAND, "demo", "--ui"],
        env=product.environment({"HOME": str(tmp_path)}),
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
    ) as demo:

        def line_with(text):
            return next(line for line in demo.stdout if text in line)

        try:
            link = line_with("The page is at").split()[-1]
            tab.goto(link)
            expect(tab.locator(".holders summary b").first).to_have_text("A")
            expect(tab.locator(".queues")).to_contain_text("B wants 1 GPU")
            os.write(keyboard, b"\n")

            line_with("Press Enter to reap it")
            expect(figure(tab, "leaked")).to_have_text("1")
            expect(tab.locator(".findings")).to_contain_text("would-reap")
            expect(tab.get_by_role("heading", name="Evidence").first).to_be_visible()
            os.write(keyboard, b"\n")

            line_with("Press Enter to end the demo")
            expect(tab.locator(".holders summary b").first).to_have_text("B")
            expect(figure(tab, "leaked")).to_have_text("0")
            expect(tab.get_by_text("No work waits for a GPU.")).to_be_visible()
            os.write(keyboard, b"\n")
            assert demo.wait(180) == 0
        finally:
            demo.terminate()
            os.close(keyboard)
            os.close(terminal)
    assert product.get(link)[0] is None
