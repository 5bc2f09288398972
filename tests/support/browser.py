"""Drives Chromium through ChromeDriver's WebDriver protocol. It opens only local files."""

import base64
import http.client
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

TAB, ENTER, ESCAPE, END, HOME, RIGHT, DOWN = "\ue004", "\ue007", "\ue00c", "\ue010", "\ue011", "\ue014", "\ue015"
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),  # it will not start as root otherwise
]


class Browser:
    def __init__(self, port, profile):
        self._port, self._session = port, "/session"
        options = {"binary": shutil.which("chromium"), "args": [*_FLAGS, f"--user-data-dir={profile}"]}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"}}
        self._session += "/" + self.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, path, method="POST", **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        try:
            connection.request(method, self._session + path, json.dumps(body) if method == "POST" else None)
            response = connection.getresponse()
            value = json.load(response)["value"]
        finally:
            connection.close()
        assert response.status == 200, value["message"]
        return value

    def _devtools(self, command, **parameters):
        return self.call("/goog/cdp/execute", cmd=command, params=parameters)

    def open(self, path, width=1440, height=900, scheme="light", scripts=True):
        self._devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )
        self._devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._devtools("Emulation.setScriptExecutionDisabled", value=not scripts)
        self.requests()
        self.call("/url", url=path.as_uri())

    def evaluate(self, expression):
        return self._devtools("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def each(self, selector, expression="it.textContent"):
        """For each element `it` that is shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].filter((it) => it.checkVisibility())"
        return self.evaluate(f"{found}.map((it) => {expression})")

    def click(self, selector):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/click")

    def press(self, keys):
        actions = [{"type": type, "value": key} for key in keys for type in ("keyDown", "keyUp")]
        self.call("/actions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def requests(self):
        """The addresses that pages have asked for since the last call."""
        events = (json.loads(entry["message"])["message"] for entry in self.call("/se/log", type="performance"))
        return [it["params"]["request"]["url"] for it in events if it["method"] == "Network.requestWillBeSent"]

    def complaints(self):
        """The errors of scripts, and what the page's policy has blocked, since the last call."""
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot", "GET"))


@contextmanager
def chromium(profile):
    with subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            browser = Browser(int(port), profile)
            try:
                yield browser
            finally:
                browser.call("", "DELETE")
        finally:
            driver.terminate()
