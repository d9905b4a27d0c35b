"""Checks `mila serve` with OpenAI's own client, then under 32 requests at once and 700 good and bad ones.

It reads the server's memory from /proc, so it runs on Linux.
"""

import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import openai

from common import CheckError, argument_parser, check_all, require
from served import KEY, Server

TOPICS = ["rivers", "bread", "the moon", "chess", "cats", "trains", "winter", "music"]
ASKS = ["Tell me about {}.", "Write a poem on {}.", "Why do people like {}?", "Name three facts about {} 😸."]
QUESTIONS = [ask.format(topic) for ask in ASKS for topic in TOPICS]


def check_client(server: Server) -> str:
    client = server.client
    model = server.model
    require([listed.id for listed in client.models.list()] == [model], "the model is not listed")
    require(client.models.retrieve(model).id == model, "the model can't be retrieved")

    question = "What is the capital of France?"
    whole = server.chat(question, logprobs=True, top_logprobs=3)
    choice = whole.choices[0]
    chunks = list(server.chat(question, stream=True, stream_options={"include_usage": True}))
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    require(streamed == choice.message.content, f"{streamed!r} was streamed for {choice.message.content!r}")
    require(chunks[-1].usage == whole.usage, "the stream's usage differs")
    spelled = b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode()
    require(spelled == streamed, f"the log-probabilities spell {spelled!r}")
    # The client's helper puts chunks together, and a reply can be handed back as it came.
    messages = [{"role": "user", "content": question}, choice.message, {"role": "user", "content": "Thanks!"}]
    with client.chat.completions.stream(model=model, messages=messages, max_tokens=8, n=2) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    require(len(choices) == 2, "`n` gave another number of choices")

    request = {"model": model, "prompt": "Once upon a time", "seed": 1, "max_tokens": 60, "stop": "."}
    story = client.completions.create(**request, logprobs=2)
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)]
    require("".join(pieces) == story.choices[0].text, "one seed gave two texts")
    require("." not in story.choices[0].text, "the text passed its stop string")
    for answer in [whole, story, *chunks]:
        type(answer).model_validate(answer.to_dict())

    refusals: list[tuple[Any, dict[str, Any]]] = [
        (openai.AuthenticationError, {"extra_headers": {"Authorization": "Bearer wrong"}}),
        (openai.NotFoundError, {"model": "other"}),
        (openai.BadRequestError, {"extra_body": {"best_of": 2}}),
    ]
    for error, more in refusals:
        try:
            server.chat("Hi", **more)
        except error:
            continue
        raise CheckError(f"there was no {error.__name__}")
    return f"openai {openai.__version__} got {streamed!r}, whole and streamed"


def check_concurrent(server: Server) -> str:
    """Continuous batching must give each request the answer that it gets alone."""

    def ask(question: str) -> Any:
        return server.chat(question, logprobs=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        together = list(pool.map(ask, QUESTIONS))
    middle = time.perf_counter()
    alone = [ask(question) for question in QUESTIONS]
    end = time.perf_counter()
    for question, one, other in zip(QUESTIONS, together, alone, strict=True):
        require(one.choices == other.choices, f"{question!r} got another answer in the batch")
    tokens = sum(answer.usage.completion_tokens for answer in alone)
    rates = f"{tokens / (middle - start):.0f} tokens/s at once, {tokens / (end - middle):.0f} in turn"
    return f"{len(QUESTIONS)} texts and their log-probabilities are those of solo requests; {rates}"


def one_request(server: Server, seed: int) -> str:
    """Sends a request of a random kind, and says which."""
    draw = random.Random(seed)
    good = {"prompt": draw.choice(QUESTIONS), "max_tokens": draw.randint(1, 8), "stream": draw.random() < 0.5}
    kinds = {
        "good": (json.dumps(good), 200),
        "malformed": (json.dumps(good)[: draw.randint(0, 30)], 400),
        "unsupported": (json.dumps(good | {"suffix": "."}), 400),
        "too long": (json.dumps(good | {"prompt": "word " * 20_000}), 400),
        "oversized": (json.dumps(good | {"prompt": "x" * 3_000_000}), 413),
        "abandoned": (json.dumps(good | {"max_tokens": 4000, "ignore_eos": True}), None),
    }
    kind = draw.choices(list(kinds), [5, 1, 1, 1, 1, 2])[0]
    body, expected = kinds[kind]
    with closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
        if expected is None:
            time.sleep(draw.random() * 0.3)
        else:
            response = connection.getresponse()
            text = response.read().decode()
            require(response.status == expected, f"a request that was {kind} got {response.status}: {text}")
    return kind


def check_load(server: Server) -> str:
    before = server.chat(QUESTIONS[0]).choices
    kinds = Counter[str]()
    memory = []
    for first in range(0, 700, 100):
        with ThreadPoolExecutor(8) as pool:
            kinds.update(pool.map(lambda seed: one_request(server, seed), range(first, first + 100)))
        deadline = time.monotonic() + 10
        while server.sequences() > 0:
            require(time.monotonic() < deadline, "abandoned sequences are still running")
            time.sleep(0.05)
        memory.append(server.memory_mb())
    require(server.chat(QUESTIONS[0]).choices == before, "the answer changed")
    summary = f"{dict(kinds)}; MB after each hundred: {', '.join(f'{mb:.0f}' for mb in memory)}"
    # The allocator keeps what each worker needed for its longest prompt, which the first 200 bring about.
    require(memory[-1] <= 1.01 * memory[1], f"the last 500 took over 1% more memory: {summary}")
    return summary


def check_stop(server: Server) -> str:
    stream = server.chat(QUESTIONS[0], stream=True, max_tokens=16, extra_body={"ignore_eos": True})
    server.process.terminate()
    require(list(stream)[-1].choices[0].finish_reason == "length", "a stream was cut short")
    require(server.process.wait(10) == 0, f"the status is {server.process.returncode}")
    return "a stream ran to its end, and the status is 0"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    parser.add_argument("--weights", default="int8", metavar="W")
    args = parser.parse_args()
    server = Server(args.mila, args.model, "--weights", args.weights)
    checks = {"client": check_client, "concurrent": check_concurrent, "load": check_load, "stop": check_stop}
    try:
        check_all(checks, lambda name: checks[name](server))
    finally:
        server.close()


if __name__ == "__main__":
    main()
