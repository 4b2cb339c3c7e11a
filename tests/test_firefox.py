"""The pages in a stock Firefox, driven by WebDriver BiDi. Playwright needs a build of its own."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest
from websockets.sync.client import connect

from agents import evaluate
from agents.circuits import analyze

ENTER, RIGHT = "\ue006", "\ue014"


class Firefox:
    def __init__(self, socket):
        self.socket, self.errors = socket, []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]
        self.send("browsingContext.activate", context=self.context)

    def send(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(60)))["type"] == "event":
            self.errors += [message["params"]["text"]] * (message["params"]["level"] == "error")
        assert message["type"] == "success", message
        return message["result"]

    def open(self, path, width):
        self.send(
            "browsingContext.setViewport", context=self.context, viewport={"width": width, "height": 900}
        )
        self.send("browsingContext.navigate", context=self.context, url=path.as_uri(), wait="complete")

    def value(self, code):
        options = {"target": {"context": self.context}, "awaitPromise": False}
        return json.loads(
            self.send("script.evaluate", expression=f"JSON.stringify({code})", **options)["result"]["value"]
        )

    def wait(self, code):
        for _ in range(600):
            if self.value(code):
                return
            time.sleep(0.1)
        raise TimeoutError(code)

    def act(self, kind, *actions):
        self.send(
            "input.performActions",
            context=self.context,
            actions=[{"type": kind, "id": kind, "actions": actions}],
        )

    def key(self, key):
        self.act("key", {"type": "keyDown", "value": key}, {"type": "keyUp", "value": key})

    def press(self, selector):
        box = self.value(f"document.querySelector({selector!r}).getBoundingClientRect()")
        place = {"x": round(box["x"] + box["width"] / 2), "y": round(box["y"] + box["height"] / 2)}
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self.act("pointer", {"type": "pointerMove", **place}, down, {"type": "pause", "duration": 100}, up)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs Firefox")
    profile = tmp_path_factory.mktemp("profile")
    # It would call its maker's servers, so all its requests go to a closed port of this machine.
    proxy = {"type": 1, "socks": "127.0.0.1", "socks_port": 9, "socks_remote_dns": True}
    (profile / "user.js").write_text(
        "".join(f'user_pref("network.proxy.{key}", {json.dumps(value)});\n' for key, value in proxy.items())
    )
    command = [program, "--headless", "--remote-debugging-port=0", "--profile", profile]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
            with connect(f"{address}/session", proxy=None) as socket:
                yield (browser := Firefox(socket))
        finally:
            process.terminate()
    assert not browser.errors


def test_the_playground_takes_presses_and_keys_while_it_plays_and_counts(firefox, demo):
    firefox.open(demo, 1100)
    firefox.press("#chapters [value=deeper]")
    firefox.key("p")
    firefox.wait("state.step > 0")
    firefox.press("[data-node='100'] circle")
    assert firefox.value("document.querySelector('#tree .goal').dataset.node") == "100"
    firefox.press("#chapters [value=heads]")
    firefox.wait("total(tallyOf('failure')) > 0")
    firefox.press("#switches [value=failure] .tally")
    assert firefox.value("state.off") == "failure"
    firefox.press("#chapters [value=you]")
    assert firefox.value("state.chapter") == "you"
    firefox.value("document.querySelector('#moves button').focus() ?? 0")
    firefox.key(ENTER)
    assert firefox.value("state.game.outcome") == "up_at_root"
    assert firefox.value("document.activeElement.textContent") == "up()"


def test_the_reports_replay_on_a_phone(firefox, tmp_path):
    (tmp_path / "tree.txt").write_text("".join(f"a/a-long-name-{number:04}.csv\n" for number in range(2000)))
    evaluate("ranked-dfs", tmp_path / "run", tasks=tmp_path / "tree.txt", episodes=1, quiet=True)
    analyze("constructed", tmp_path / "circuit", depth=2, probes=8, episodes=4, quiet=True)
    for page, shown in (("run/report.html", "#outline .current"), ("circuit/circuit.html", "#tree .current")):
        firefox.open(tmp_path / page, 375)
        before = firefox.value(f"document.querySelector('{shown}').textContent")
        firefox.key(RIGHT)
        assert firefox.value(f"document.querySelector('{shown}').textContent") != before
        assert firefox.value("document.documentElement.scrollWidth") <= 375
