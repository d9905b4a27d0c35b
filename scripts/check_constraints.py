"""Checks constrained decoding in `mila serve`: its answers, what it costs, and 64 clients at once.

The `jsonschema` package judges each answer. The server's memory is read from /proc, so it runs on Linux.
"""

import http.client
import json
import random
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from jsonschema import Draft202012Validator

from common import Mila, argument_parser, check_all, cpu_name, require
from served import KEY, Server


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def listing(items: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def text(**keywords: Any) -> dict[str, Any]:
    return {"type": "string"} | keywords


SHORT = text(maxLength=24)
PET = {
    "oneOf": [
        record(kind={"const": "cat"}, lives={"type": "integer"}),
        record(kind={"const": "dog"}, tag=SHORT),
    ]
}
TREE = record(label=SHORT, children=listing({"$ref": "#/$defs/tree"}, 0, 1))
SCHEMAS = [
    record(name=text(), age={"type": "integer"}),
    record(name=SHORT, age={"type": "integer", "minimum": 18, "maximum": 65}, alive={"type": "boolean"}),
    record(mood={"enum": ["happy", "sad", "très bien 😸", 'say "no"', 3, None]}),
    record(price={"type": "number", "exclusiveMinimum": -2.5, "maximum": 99.75}),
    record(count={"type": "integer", "multipleOf": 7, "minimum": -70, "maximum": 700}),
    record(day=text(format="date"), at=text(format="date-time"), id=text(format="uuid")),
    record(mail=text(format="email", maxLength=40), host=text(format="ipv4")),
    record(code=text(pattern=r"^[A-Z]{2}-\d{3}$"), note=text(pattern="cat", maxLength=12)),
    record(word=text(minLength=5, maxLength=8)),
    record(home=record(city=SHORT, position=listing({"type": "number"}, 2, 2))),
    record(nick={"anyOf": [SHORT, {"type": "null"}]}, size={"type": ["integer", "boolean"]}),
    record(pets=listing(PET, 1, 3)),
    record(a=SHORT, b={"type": "boolean"}, c={"type": "integer"}) | {"required": ["b"]},
    record(**{"ключ": SHORT, "a/b~c": {"const": {"x": [1, "<|im_end|>"]}}}),
    listing(SHORT, 2, 4),
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"type": "object", "patternProperties": {"^x[0-9]$": {"type": "boolean"}}, "additionalProperties": False},
    {"type": "object"},
]
TOPICS = ["a sailor", "a shop", "a garden", "a train", "a chess club"]


def in_schema(schema: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def question(index: int) -> str:
    return f"Describe {TOPICS[index // len(SCHEMAS) % len(TOPICS)]} as JSON."


def check_validity(start: Callable[..., Server]) -> str:
    def ask(index: int) -> bool:
        schema = SCHEMAS[index % len(SCHEMAS)]
        more = {"temperature": 1.5, "seed": index, "max_tokens": 300} | in_schema(schema)
        choice = server.chat(question(index), **more).choices[0]
        if choice.finish_reason == "length":
            return False
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        answer = choice.message.content
        require(validator.is_valid(json.loads(answer)), f"{answer!r} does not fit {schema}")
        return True

    finished: list[bool] = []
    with closing(start()) as server, ThreadPoolExecutor(32) as pool:
        while sum(finished) < 500:
            finished += pool.map(ask, range(len(finished), len(finished) + 100))
    kinds = len({index % len(SCHEMAS) for index, is_finished in enumerate(finished) if is_finished})
    cut = len(finished) - sum(finished)
    return (
        f"all {sum(finished)} finished answers are valid, over {kinds} schemas; {cut} were cut at 300 tokens"
    )


def check_cost(start: Callable[..., Server]) -> str:
    """Each constrained answer is timed beside a free one of as many tokens. Compiling its schema counts."""

    def ask(index: int, **more: Any) -> int:
        # The clients share the server's cores, so these are plain HTTP, which takes the least from it.
        request = {
            "messages": [{"role": "user", "content": question(index)}],
            "temperature": 0.7,
            "seed": index,
        }
        return int(server.post("/v1/chat/completions", request | more)["usage"]["completion_tokens"])

    def constrained(index: int) -> int:
        return ask(index, max_tokens=64, **in_schema(SCHEMAS[index % len(SCHEMAS)]))

    def free(index: int) -> int:
        return ask(index, max_tokens=lengths[index], ignore_eos=True)

    def seconds(side: Callable[[int], int], indices: range, clients: int) -> float:
        with ThreadPoolExecutor(clients) as pool:
            begun = time.perf_counter()
            list(pool.map(side, indices))
            return time.perf_counter() - begun

    found = []
    count = 3 * len(SCHEMAS)
    # With guesses, the tokens that a schema forces go through the model together.
    for name, clients, guesses in [
        ("alone", 1, "7"),
        ("alone, with no guesses", 1, "0"),
        ("20 at once", 20, "7"),
    ]:
        with closing(start("--draft-tokens", guesses)) as server:
            lengths = [constrained(index) for index in range(count)]
            groups = (
                [range(count)] * 15 if clients > 1 else [range(index, index + 1) for index in range(count)]
            )
            times = [[seconds(side, group, clients) for side in (free, constrained)] for group in groups]
        found.append((name, sum(pair[0] for pair in times) / sum(pair[1] for pair in times)))
    summary = "of the free speed: " + "; ".join(f"{name} {ratio:.2f}" for name, ratio in found)
    require(all(ratio > 0.9 for _, ratio in found), summary)
    return summary


CONTEXT = 1024
BATCH = 8


def crowd_request(index: int) -> dict[str, Any]:
    tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMAS[1]}}
    kinds: list[dict[str, Any]] = [
        {"frequency_penalty": 0.5, "ignore_eos": True},
        in_schema(SCHEMAS[index // 4 % len(SCHEMAS)]),
        {"tools": [tool], "tool_choice": "required" if index % 8 == 2 else "auto"},
    ]
    messages = [{"role": "user", "content": question(index * 7)}]
    request = {"messages": messages, "seed": index, "max_tokens": 96, "logprobs": True, "stream": True}
    # An answer of this size outgrows the connection's buffers, so its slow reader pauses it.
    slow: dict[str, Any] = {"max_tokens": 900, "top_logprobs": 20} if is_slow(index) else {}
    if index % 8 == 7:
        slow["structured_outputs"] = {"regex": "([a-z]{1,5} ){2000}"}
    return request | kinds[index % 4 % 3] | slow


def is_slow(index: int) -> bool:
    return index % 4 == 3


def stream(
    server: Server, index: int, pause: Callable[[], object] | None = None, most: int | None = None
) -> list[Any]:
    """A client's chunks, up to `most`, without their random ids. Any `pause` follows the first."""
    chunks: list[Any] = []
    with closing(http.client.HTTPConnection(server.address)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096 if pause else 1 << 20)
        body = json.dumps(crowd_request(index))
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        require(response.status == 200, f"client {index} got status {response.status}")
        for line in response:
            if line.startswith(b"data: {") and len(chunks) != most:
                (choice,) = json.loads(line[6:])["choices"]
                for call in choice["delta"].get("tool_calls", []):
                    call.pop("id", None)
                chunks.append(choice)
                if pause and len(chunks) == 1:
                    pause()
            elif len(chunks) == most:
                break
    return chunks


def check_crowd(start: Callable[..., Server]) -> str:
    may_read = threading.Event()

    def client(index: int) -> list[Any]:
        if is_slow(index):
            return stream(server, index, pause=may_read.wait)
        return stream(server, index, most=random.Random(index).randint(1, 20) if index % 5 == 0 else None)

    with closing(start("--context", str(CONTEXT), "--batch", str(BATCH), "--timeout", "300")) as server:
        server.chat("Hello", **in_schema(SCHEMAS[0]))
        idle = server.memory_mb()
        with ThreadPoolExecutor(64) as pool:
            answers = pool.map(client, range(64))
            # The slow clients read on only once the server has nothing left to do.
            made = -1.0
            while made != (made := server.metric("generation_tokens_total")) or made < 1000:
                time.sleep(5)
            paused = server.metric("num_requests_running")
            may_read.set()
            together = list(answers)
        preempted = server.metric("num_preemptions_total")
        require(paused > 0 and preempted > 0, f"{paused} sequences were paused, and {preempted} preempted")
        peak = server.memory_mb("VmHWM")
        alone = [stream(server, index) for index in range(64)]
    for index, (chunks, expected) in enumerate(zip(together, alone, strict=True)):
        has_left = index % 5 == 0 and not is_slow(index)
        require(
            chunks == (expected[: len(chunks)] if has_left else expected),
            f"client {index} got another answer",
        )
    # The bound of docs/serving.md, for SmolLM2-135M's 23,040 bytes a token and 49,152 ids.
    cache = (2 * BATCH + 8) * CONTEXT * 23_040 / 1e6
    logits = (BATCH + 96) * 49_152 * 4 / 1e6
    bound = idle + cache + logits + 64 * 1.0
    summary = f"{idle:.0f} MB when idle, and at most {peak:.0f} MB against a bound of {bound:.0f}"
    require(peak <= bound, summary)
    slowed = f"{paused:.0f} were paused, {preempted:.0f} preempted"
    return f"each got the chunks that it gets alone; {slowed}; {summary}"


def main() -> None:
    checks = {"validity": check_validity, "cost": check_cost, "crowd": check_crowd}
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=checks, help="run just this check")
    args = parser.parse_args()
    mila: Mila = args.mila

    def start(*options: str) -> Server:
        return Server(mila, "HuggingFaceTB/SmolLM2-135M-Instruct", "--weights", "int8", *options)

    print(cpu_name())
    check_all([args.only] if args.only else checks, lambda name: checks[name](start))


if __name__ == "__main__":
    main()
