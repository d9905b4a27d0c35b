"""Checks `mila serve` with the programs that people point at it.

They are OpenAI's client, LangChain, Prometheus's parser and, given `--data`, lm-evaluation-harness. A small
model may answer wrongly, so the checks are of the form of its answers, and that streaming changes nothing.
"""

import json
import os
from contextlib import closing
from typing import Any, Literal

import openai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, Field

from common import argument_parser, check_all, require
from lm_eval_peer import score
from served import KEY, Server

STORY = "Ada is 36 years old, lives in London and likes chess. Describe her as JSON."
WEATHER = "What is the weather in Paris, in celsius?"


class Home(BaseModel):
    city: str = Field(max_length=30)


class Person(BaseModel):
    """A person."""

    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)
    home: Home | None
    likes: list[Literal["chess", "music", "rowing"]] = Field(max_length=3)


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: str = Field(max_length=30)
    unit: Literal["celsius", "fahrenheit"]


@tool
def get_weather(city: str, unit: Literal["celsius", "fahrenheit"]) -> str:
    """Gives the weather in a city."""
    return f"It is 21 degrees {unit} in {city}."


def complete(server: Server, is_streamed: bool, **request: Any) -> Any:
    """The client's parsed choice."""
    completions = server.client.chat.completions
    request |= {"model": server.model, "temperature": 0}
    if not is_streamed:
        return completions.parse(**request).choices[0]
    with completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0]


def check_parse(server: Server) -> str:
    messages = [{"role": "user", "content": STORY}]
    whole, streamed = (
        complete(server, is_streamed, messages=messages, response_format=Person).message.parsed
        for is_streamed in (False, True)
    )
    require(isinstance(whole, Person) and whole == streamed, f"{whole!r} was streamed as {streamed!r}")
    return repr(whole)


def check_tool_round(server: Server) -> str:
    tools = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Person)]
    rounds = []
    for is_streamed in (False, True):
        messages: list[Any] = [{"role": "user", "content": WEATHER}]
        named = {"type": "function", "function": {"name": "Weather"}}
        choice = complete(server, is_streamed, messages=messages, tools=tools, tool_choice=named)
        (call,) = choice.message.tool_calls
        arguments = call.function.parsed_arguments
        require(choice.finish_reason == "tool_calls" and isinstance(arguments, Weather), f"it gave {choice}")
        result = get_weather.invoke(arguments.model_dump())
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = complete(server, is_streamed, messages=messages, tools=tools, tool_choice="none").message
        require(bool(answer.content) and "<tool_call" not in answer.content, f"it went on with {answer}")
        rounds.append((arguments, answer.content))
    require(rounds[0] == rounds[1], f"{rounds[0]} was streamed as {rounds[1]}")
    return f"{rounds[0][0]!r}, and then {rounds[0][1][:80]!r}"


def check_own_choice(server: Server) -> str:
    """The model must see for itself that it needs two calls, and then that it needs no more."""
    options = {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 1000}
    found = []
    for is_streamed in (False, True):
        messages: list[Any] = [{"role": "user", "content": "How warm is it in Rome and in Oslo, in celsius?"}]
        for _ in range(3):
            messages.append(reply := complete(server, is_streamed, messages=messages, **options).message)
            for call in reply.tool_calls or []:
                result = get_weather.invoke(call.function.parsed_arguments.model_dump())
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not reply.tool_calls:
                break
        results = [message["content"] for message in messages[1:] if isinstance(message, dict)]
        require(len(results) == 2 and "21" in reply.content, f"the chat was {messages}")
        found.append(
            (len(messages[1].tool_calls), len(getattr(messages[1], "reasoning_content", "")), reply.content)
        )
    require(found[0] == found[1], f"{found[0]} was streamed as {found[1]}")
    calls, reasoning, answer = found[0]
    return f"{calls} calls at once after {reasoning} characters of reasoning, and at last {answer[:120]!r}"


def langchain_model(server: Server, **more: Any) -> Any:
    return ChatOpenAI(
        base_url=server.url, api_key=KEY, model=server.model, temperature=0, max_tokens=300, **more
    )


def check_structured_output(server: Server) -> str:
    found = []
    for method in ["json_schema", "function_calling"]:
        chain = langchain_model(server).with_structured_output(Person, method=method)
        whole = chain.invoke(STORY)
        streamed = list(chain.stream(STORY))[-1]
        require(isinstance(whole, Person) and whole == streamed, f"{whole!r} was streamed as {streamed!r}")
        found.append(f"{method}: {whole!r}")
    # With no schema to end it, a tiny model's greedy list would repeat itself.
    chain = langchain_model(server, frequency_penalty=1).with_structured_output(method="json_mode")
    require(chain.invoke(STORY) == list(chain.stream(STORY))[-1], "JSON mode streamed another object")
    return "; ".join(found)


def check_bind_tools(server: Server) -> str:
    def ask(model: Any, messages: list[Any], is_streamed: bool) -> Any:
        if not is_streamed:
            return model.invoke(messages)
        first, *rest = model.stream(messages)
        return sum(rest, first)

    model = langchain_model(server)
    calling = model.bind_tools([get_weather], tool_choice="any", parallel_tool_calls=False)
    rounds = []
    for is_streamed in (False, True):
        messages = [HumanMessage(WEATHER, name="ada")]
        messages.append(ask(calling, messages, is_streamed))
        (call,) = messages[-1].tool_calls
        messages.append(get_weather.invoke(call))
        answer = ask(model.bind_tools([get_weather]), messages, is_streamed)
        require(
            bool(answer.content or answer.tool_calls) and not answer.invalid_tool_calls, f"it gave {answer}"
        )
        rounds.append((call["args"], answer.content, [later["args"] for later in answer.tool_calls]))
    require(rounds[0] == rounds[1], f"{rounds[0]} was streamed as {rounds[1]}")
    return f"{rounds[0][0]}, and then {rounds[0][1][:80]!r}"


def check_metrics(server: Server) -> str:
    def read() -> dict[str, float]:
        families = text_string_to_metric_families(server.get("/metrics"))
        return {sample.name: sample.value for family in families for sample in family.samples}

    before = read()
    usage = server.chat(WEATHER).usage
    after = read()
    for name, tokens in [("prompt", usage.prompt_tokens), ("generation", usage.completion_tokens)]:
        key = f"vllm:{name}_tokens_total"
        require(after[key] - before[key] == tokens, f"{key} went from {before[key]} to {after[key]}")
    return f"{len(after)} series, which count a chat's tokens"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    parser.add_argument("--weights", default="f32", metavar="W")
    parser.add_argument("--data", help="multiple choice with `query`, `choices` and `gold`, as JSON Lines")
    parser.add_argument(
        "--agent", action="store_true", help="check only that the model calls tools by itself"
    )
    args = parser.parse_args()

    def check_harness(server: Server) -> str:
        os.environ["OPENAI_API_KEY"] = KEY
        options = {"model": server.model, "base_url": f"{server.url}/completions", "auth_token": KEY}
        theirs = score("local-completions", args.data, model_args=options, batch_size=16)
        ours = args.mila("eval", args.model, "--data", args.data, "--weights", args.weights).json()
        summary = f"the harness has {json.dumps(theirs)}"
        require(
            all(abs(ours[key] - theirs[key]) < 1e-9 for key in theirs), f"{summary}, and mila eval {ours}"
        )
        return f"{summary}, as mila eval does"

    checks = {
        "openai parse": check_parse,
        "openai tool round": check_tool_round,
        "langchain with_structured_output": check_structured_output,
        "langchain bind_tools": check_bind_tools,
        "prometheus": check_metrics,
    } | ({"lm-evaluation-harness": check_harness} if args.data else {})
    if args.agent:
        checks = {"openai, with tool_choice auto": check_own_choice}
    with closing(Server(args.mila, args.model, "--weights", args.weights)) as server:
        check_all(checks, lambda name: checks[name](server))


if __name__ == "__main__":
    main()
