"""A `mila serve` of a script's own, on a free port of loopback."""

import http.client
import json
import re
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

import openai

from common import Mila, require

KEY = "a-key-for-this-check"


class Server:
    def __init__(self, mila: Mila, model: str, *options: str) -> None:
        command = [mila.binary, "serve", model, "--port", "0", "--api-key", KEY, *options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8")
        assert self.process.stderr is not None
        stderr = ""
        while not (found := re.search(r"http://(\S+)/v1", stderr)):
            line = self.process.stderr.readline()
            require(line != "", f"the server did not start: {stderr}")
            stderr += line
        self.model = model
        self.address = found[1]
        self.url = found[0]
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def chat(self, question: str, **more: Any) -> Any:
        request = {"model": self.model, "temperature": 0, "max_tokens": 32} | more
        return self.client.chat.completions.create(
            messages=[{"role": "user", "content": question}], **request
        )

    def memory_mb(self, key: str = "VmRSS") -> float:
        """Its resident memory, or with `VmHWM` the peak of that. It reads /proc, so it needs Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{key}:")[1].split()[0]) / 1000

    def get(self, path: str) -> str:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {KEY}"})
            return connection.getresponse().read().decode()

    def post(self, path: str, body: Any) -> Any:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {KEY}"})
            return json.load(connection.getresponse())

    def metric(self, name: str) -> float:
        (value,) = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.get("/metrics"), re.MULTILINE)
        return float(value)

    def sequences(self) -> int:
        return int(json.loads(self.get("/health"))["sequences"])
