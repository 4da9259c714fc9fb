"""Makes the README's pictures from the real product: python -m tests.support.pictures [MODEL]"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.font_manager
from PIL import Image, ImageDraw, ImageFont

from tests.support import engines
from tests.support.browsers import chromium
from tests.support.screens import COMMAND, Terminal

DOCS = Path(__file__).parents[2] / "docs"
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Write a short Python function that reverses the words in a sentence."
FOLLOW_UP = "Now add type hints to it. Give only the code."

COLUMNS, ROWS = 96, 26
CELL = (9, 19)
MARGIN = 12
COLOURS = {"default": "#e6e8ee", "brown": "#f0a93b", "blue": "#7aa2f7", "brightblue": "#7aa2f7"}
COLOURS |= {
    "cyan": "#56d4dd",
    "brightcyan": "#56d4dd",
    "green": "#9ece6a",
    "brightgreen": "#9ece6a",
}


def font(weight):
    path = matplotlib.font_manager.findfont(f"DejaVu Sans Mono:weight={weight}")
    return ImageFont.truetype(path, 15)


def draw(rows, fonts):
    picture = Image.new(
        "RGB", (COLUMNS * CELL[0] + 2 * MARGIN, ROWS * CELL[1] + 2 * MARGIN), "#12141a"
    )
    pen = ImageDraw.Draw(picture)
    for y, row in enumerate(rows):
        for x, cell in row.items():
            is_spinner = "\u2800" <= cell.data <= "\u28ff"  # The font has no Braille.
            place = (MARGIN + x * CELL[0], MARGIN + y * CELL[1])
            colour = COLOURS.get(cell.fg, COLOURS["default"])
            pen.text(place, "·" if is_spinner else cell.data, colour, fonts[cell.bold])
    return picture.quantize(32)


def record_chat(url):
    terminal = Terminal(
        "chat", f"--url={url}", "--temperature=0", "--nohistory", columns=COLUMNS, rows=ROWS
    )
    terminal.wait_for(lambda text: text.endswith(">>>"))
    frames = []

    def film(seconds=0.08):
        ends = time.monotonic() + seconds
        while time.monotonic() < ends:
            time.sleep(0.04)
            terminal.read()
        frames.append((time.monotonic(), [dict(terminal.screen.buffer[y]) for y in range(ROWS)]))

    for replies, message in enumerate((QUESTION, FOLLOW_UP), 1):
        for word in re.findall(r"\S+ ?", message):
            terminal.process.send(word)
            film()
        terminal.process.send("\r")
        while terminal.text.count("tokens a round") < replies:
            film()
        film(0.3)
        film(1.5)
    terminal.process.close()

    fonts = [font("normal"), font("bold")]
    first, *rest = [draw(rows, fonts) for _, rows in frames]
    moments = [moment for moment, _ in frames]
    lengths = [
        1000 * (b - a) for a, b in zip(moments, [*moments[1:], moments[-1] + 4], strict=True)
    ]
    first.save(DOCS / "chat.gif", save_all=True, append_images=rest, duration=lengths, loop=0)


def photograph_page(url):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 700})
        page.set_default_timeout(200_000)
        page.goto(url)
        page.click("summary")
        page.fill("#temperature", "0")
        page.click("summary")
        for message in (
            "Why is the sky blue? Answer in three sentences.",
            "Repeat that, with 'heavens' for 'sky'.",
        ):
            page.fill("#message", message)
            page.press("#message", "Enter")
            page.wait_for_selector("#send:text('Send')")
        page.screenshot(path=DOCS / "page.png")


def main(model=MODEL):
    command = [COMMAND, "serve", model, "--port=0", "--nocompile_behind"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            engines.eventually(lambda: "Serving " in Path(log.name).read_text(), 900)
            url = re.search(r"(http://\S+)/v1", Path(log.name).read_text())[1]
            record_chat(url)
            photograph_page(url)
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
