"""A driver that sends key presses and clicks to the TUI and reads its screen."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from textual.pilot import Pilot

from chatagent.tui.app import ChatApp


class TuiDriver:
    """Wraps a running `ChatApp` and its Textual `Pilot`."""

    def __init__(self, app: ChatApp, pilot: Pilot[None]) -> None:
        self.app, self.pilot = app, pilot

    def get_screen_text(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    def get_message_texts(self):
        return [message.content for message in self.app.session.snapshot.messages]

    async def wait_until(self, condition):
        """Wait until `condition`, a predicate, returns true or, if it is a string, appears on the screen."""
        for _ in range(3000):
            await self.pilot.pause()
            if condition in self.get_screen_text() if isinstance(condition, str) else condition():
                return
            await asyncio.sleep(0.01)
        raise AssertionError(f"Timed out waiting for {condition!r}. Screen:\n{self.get_screen_text()}")

    async def wait_until_idle(self):
        """Wait until no key press, action or timeline worker is pending."""
        await self.wait_until(lambda: not self.app.typing_guard.pending_keys)
        await self.wait_until(
            lambda: (
                not self.app.session.action_queue
                and not any(worker.group == "timeline" for worker in self.app.workers)
            )
        )

    async def press_keys(self, *keys):
        """Press each key, and wait until the app is idle after each."""
        for key in keys:
            await self.pilot.press(key)
            await self.wait_until_idle()

    async def type_text(self, text):
        """Press each character or key name in `text`, without waiting until the app is idle."""
        await self.pilot.press(*text)

    async def send_prompts(self, *texts):
        for text in texts:
            await self.type_text(text)
            await self.press_keys("enter")

    async def run_command(self, title):
        """Run the command that matches `title` from the command palette."""
        await self.pilot.press("ctrl+p", *title)
        await self.wait_until(lambda: self.get_screen_text().count(title) > 1)
        await self.press_keys("enter")

    async def click_text(self, text, **options):
        """Click the first occurrence of `text` on the screen. `options` are passed to `Pilot.click`."""
        y, line = next((y, line) for y, line in enumerate(self.get_screen_text().split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), y), **options)
        await self.wait_until_idle()


@asynccontextmanager
async def launch_tui(open_chat, size=(140, 40), **options) -> AsyncIterator[TuiDriver]:
    """Run a headless `ChatApp` with the chat factory `open_chat` and `options`, and yield its driver."""
    app = ChatApp(open_chat, **options)
    try:
        async with app.run_test(size=size) as pilot:
            await (driver := TuiDriver(app, pilot)).wait_until_idle()
            yield driver
    finally:
        app.session.close()
