import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import pytest
from conftest import COMMAND, RECORDS, command, weights

import mila

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, []),
        ({"temperature": 1.4, "top_k": 9, "top_p": 0.9}, ["--temperature=1.4", "--top-k=9", "--top-p=0.9"]),
        ({"min_p": 0.1, "repetition_penalty": 1.5}, ["--min-p=0.1", "--repetition-penalty=1.5"]),
        (
            {"frequency_penalty": 1, "presence_penalty": -1},
            ["--frequency-penalty=1", "--presence-penalty=-1"],
        ),
        (
            {"ignore_eos": True, "slide": True, "alternatives": 2},
            ["--ignore-eos", "--slide", "--alternatives=2"],
        ),
        (
            {"stop": "ss", "end_tokens": [63], "max_tokens": 30},
            ["--stop=ss", "--end-token=63", "--max-tokens=30"],
        ),
        ({"schema": SCHEMA}, ["--schema", json.dumps(SCHEMA)]),
        ({"pattern": "[a-f]{9}"}, ["--pattern=[a-f]{9}"]),
        ({"choices": ["one", "two"]}, ["--choice=one", "--choice=two"]),
    ],
)
def test_decoding_gives_the_commands_bits(model, options, flags):
    theirs = command("generate", model.source, "--prompt=user", "--prompt-ids=1,2", "--seed=4", *flags)
    ours = model.generate(["user", np.array([1, 2])], seed=4, **options)
    for completion, line in zip(ours, theirs, strict=True):
        for key in ["text", "ids", "logprobs", "finish", "alternatives"]:
            assert getattr(completion, key) == line.get(key, [])
    assert model.generate("user", seed=4, **options) == ours[0]
    assert model.complete([1, 2], seed=4, **options) == ours[1].text
    assert "".join(model.stream("user", seed=4, **options)) == str(ours[0])


def test_a_pydantic_model_gets_only_its_own_keys(model, caplog):
    class Inner(pydantic.BaseModel):
        on: bool

    class Outer(pydantic.BaseModel):
        inner: Inner

    comma = {model.encode(",")[0]: 100}
    text = model.complete("a", schema=Outer, logit_bias=comma, temperature=0, slide=True)
    assert json.loads(text) == Outer.model_validate_json(text).model_dump() and not caplog.text
    model.complete("a", schema=json.dumps(SCHEMA), max_tokens=2)
    assert "may not fit" in caplog.text


def test_without_a_seed_equal_prompts_get_different_texts(model):
    first, second = model.generate(["a", "a"], temperature=9, ignore_eos=True, max_tokens=20)
    assert first.ids != second.ids


def test_a_chat_is_the_commands(model):
    line = [COMMAND, "chat", model.source, "--system=add", "--seed=2", "--max-tokens=6", "--log=log.jsonl"]
    subprocess.run(line, input="1 + 2?\n3 + 1?\n", text=True, capture_output=True, check=True)
    logged = json.loads(Path("log.jsonl").read_text().splitlines()[-1])
    chat = model.chat(system="add")
    pieces = []
    chat.say("1 + 2?", seed=2, max_tokens=6)
    reply = chat.say("3 + 1?", seed=2, max_tokens=6, on_text=pieces.append)
    assert list(chat.messages) == logged["messages"] and "".join(pieces) == str(reply)
    assert (reply.prompt_ids, reply.reused) == (logged["prompt_ids"], logged["reused"])

    chat.messages = chat.messages[:1]
    asked = [*chat.messages, {"role": "user", "content": "1 + 2?"}]
    greedy = chat.say("1 + 2?", temperature=0)
    assert (model.complete(asked, temperature=0), model.encode(asked)) == (greedy.text, greedy.prompt_ids)
    with pytest.raises(mila.Error, match="still generating"):
        chat.say("1", choices=["a"], on_text=lambda _: chat.messages)


def test_scores_and_tables_are_the_commands(model):
    for options, flags in [
        ({}, []),
        ({"against": mila.load(model.source, weights="int4")}, None),
        (
            {"generate": True, "match": "number", "max_tokens": 3},
            ["--generate", "--match=number", "--max-tokens=3"],
        ),
        ({"set": {"data.columns": {"text": "question"}}}, ['--set=data.columns={"text": "question"}']),
    ]:
        scores = model.evaluate(RECORDS, **options)
        assert (
            scores["kl"] > 0
            if flags is None
            else [scores] == command("eval", model.source, "--data=sums.jsonl", *flags)
        )
    theirs = command("generate", model.source, "--prompts=sums.jsonl", "--seed=1", "--max-tokens=4")
    kept = ["question", "answer", "text", "finish"]
    assert model.generate_table(RECORDS, seed=1, max_tokens=4) == [
        {key: line[key] for key in kept} for line in theirs
    ]


@pytest.mark.parametrize(
    ("out", "options"), [("hf", {}), ("own", {"format": "mila", "weights": "int8"}), ("a.gguf", {})]
)
def test_an_export_is_the_commands(out, options):
    source = FIXTURES / "hf/llama"
    command(
        "export", source, "--out", f"their-{out}", *(f"--{key}={value}" for key, value in options.items())
    )
    assert mila.load(source).export(out, **options)["weight_bytes"] > 0
    read = (lambda file: Path(file).read_bytes()) if out.endswith(".gguf") else weights
    assert read(out).replace(b"their-", b"") == read(f"their-{out}").replace(b"their-", b"")


def test_quantizing_is_the_commands():
    source = FIXTURES / "hf/llama"
    (theirs,) = command("quantize", source, "--out=theirs", "--tokens=1024", "--seed=3")
    ours = mila.load(source).quantize("ours", tokens=1024, seed=3)
    assert (ours["kl"], weights("ours")) == (theirs["kl"], weights("theirs"))
    with pytest.raises(mila.Error, match="rounded twice"):
        mila.load(source, weights="int8").quantize("again")


def test_arrays_agree_with_each_other_and_with_decoding(model):
    prompt = "user: 1"
    logits = model.logits(prompt)
    assert logits.dtype == np.float32 and logits.shape == (7, model.config["vocab"])
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scored = model.generate(prompt, prompt_logprobs=True, max_tokens=0).prompt_logprobs
    np.testing.assert_allclose(log_probs[range(6), model.encode(prompt)[1:]], scored, atol=1e-5)

    captured = model.capture(prompt, ["norm", "blocks.*.mlp"])
    assert list(captured) == ["blocks.0.mlp", "blocks.1.mlp", "norm"]
    np.testing.assert_allclose(captured["norm"] @ model.get_parameter("head.weight").T, logits, atol=1e-4)

    exact = model.state_dict()
    rounded = mila.load(model.source, weights="int8").state_dict()
    assert sum(array.size for array in exact.values()) == command("inspect", model.source)[0]["parameters"]
    assert 0 < max(np.abs(exact[name] - rounded[name]).max() for name in exact) < 0.01


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda model: mila.load("no/such/folder"), mila.Error, "no/such/folder"),
        (lambda model: mila.load(model.source, weights="int"), mila.Error, "use f32, bf16"),
        (lambda model: model.complete("a", temprature=1), mila.Error, "`temperature`"),
        (lambda model: model.complete("a", top_p=2), mila.Error, "`top_p` must be"),
        (lambda model: model.complete("a", max_tokens=-1), mila.Error, "max_tokens"),
        (lambda model: model.complete("a", schema={"not": {}}), mila.Error, 'keyword "not"'),
        (lambda model: model.complete("a", pattern="a", choices=["a"]), mila.Error, "only one"),
        (lambda model: model.complete(None), TypeError, "a prompt must be"),
        (
            lambda model: model.complete([{"role": "user", "content": "a", "images": []}]),
            mila.Error,
            "just a `role`",
        ),
        (lambda model: model.complete(["a", "b"]), TypeError, "`generate` takes a list"),
        (lambda model: model.generate(pd.DataFrame(RECORDS)), TypeError, "`generate_table`"),
        (lambda model: model.generate(pd.Series([np.nan, "a"])), TypeError, "not nan"),
        (lambda model: model.complete("a", temperature=np.nan), mila.Error, "NaN"),
        (lambda model: model.complete("a\ud83d"), mila.Error, "half of a character"),
        (lambda model: model.decode([-100]), mila.Error, "-100"),
        (lambda model: model.evaluate(None), TypeError, "must be a path"),
        (lambda model: model.stream(""), mila.Error, "empty"),
        (lambda model: model.logits([10**6]), mila.Error, "vocabulary"),
        (lambda model: model.logits("a" * 97), mila.Error, "context"),
        (lambda model: model.capture("a", "blocks.9"), mila.Error, "no activation"),
        (lambda model: model.get_parameter("norm.wieght"), mila.Error, "norm.weight"),
        (lambda model: model.evaluate(RECORDS, match="number"), mila.Error, "generate=True"),
        (lambda model: model.export("."), mila.Error, "overwrites nothing"),
    ],
)
def test_errors_have_milas_messages(model, call, kind, cause):
    with pytest.raises(kind) as raised:
        call(model)
    assert cause in str(raised.value)


def test_threads_share_a_model(model):
    def ask(seed):
        return model.complete("user", seed=seed, ignore_eos=True, max_tokens=60)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(16))) == list(map(ask, range(16)))


ENDLESS = {"max_tokens": 10**9, "slide": True, "ignore_eos": True}


@pytest.mark.parametrize(
    "work",
    [
        lambda model: model.complete("a", **ENDLESS),
        lambda model: list(model.stream("a", **ENDLESS)),
        lambda model: model.chat().say("a", **ENDLESS),
        lambda model: model.generate_table(RECORDS, **ENDLESS),
        lambda model: model.quantize("small", tokens=10**7),
    ],
)
def test_ctrl_c_ends_long_work_and_leaves_the_model_whole(model, work):
    before = model.complete("a", seed=1)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        work(model)
    assert model.complete("a", seed=1) == before
    assert sorted(path.name for path in Path().iterdir()) == ["sums.jsonl", "tiny.json"]


def test_the_types_are_those_of_the_package():
    Path("use.py").write_text(
        "import mila\n"
        "model = mila.train({}, data=[{'text': 'a'}]).model\n"
        "texts: list[str] = [model.generate('a', top_k=1).text, model.generate(['a'])[0].text]\n"
        "model.complete('a', top_k='many')\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "use.py"], capture_output=True, text=True
    )
    assert checked.stdout.startswith("use.py:4: error") and "Found 1 error" in checked.stdout, checked.stdout
    stubs = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "mila._native"], capture_output=True, text=True
    )
    assert stubs.returncode == 0, stubs.stdout
