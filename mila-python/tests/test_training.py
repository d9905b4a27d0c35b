import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from conftest import COMMAND, CONFIG, RECORDS, command, weights

import mila

FORMS = {
    "path": lambda: Path("sums.jsonl"),
    "paths": lambda: ["sums.jsonl"],
    "dicts": lambda: RECORDS,
    "generator": lambda: iter(RECORDS),
    "frame": lambda: pd.DataFrame(RECORDS, index=range(30, 0, -1)),
    "frame of numbers": lambda: pd.DataFrame(RECORDS).astype({"answer": "int64", "question": "category"}),
    "data set": lambda: datasets.Dataset.from_list(RECORDS).with_format("numpy"),
    "iterable data set": lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_commands_bits(form):
    (summary,) = command("train", "tiny.json", "--data", "sums.jsonl", "--out", "theirs")
    trained = mila.train(CONFIG, data=FORMS[form](), out="ours")
    assert weights("ours") == weights("theirs")
    assert (trained.steps, trained.val_loss) == (12, summary["val_loss"])


def test_a_config_is_a_recipe_a_path_or_a_dict():
    Path("notes.txt").write_text("the cat sat on the mat. " * 40)
    changes = {"train.steps": 2, "train.sequence": np.int64(16), "train.optimizer.lr": 0.01}
    flags = [f"--set={key}={value}" for key, value in changes.items()]
    command("train", "quickstart", "--data", "notes.txt", "--out", "theirs", *flags)
    mila.train("quickstart", data="notes.txt", set=changes, out="recipe")
    mila.train(Path("recipe/config.json"), out="path")
    config = json.loads(Path("recipe/config.json").read_text())
    config["data"]["train"] = [Path("notes.txt")]
    mila.train(config, out="dict")
    assert weights("theirs") == weights("recipe") == weights("path") == weights("dict")


@pytest.mark.parametrize("dtype", ["float64", "Int64", "object"])
def test_a_missing_cell_is_empty_and_whole_numbers_stay_whole(run, dtype):
    frame = pd.DataFrame([*RECORDS, {"question": "none?", "answer": None}])
    frame["answer"] = pd.Series([*(int(record["answer"]) for record in RECORDS), None], dtype=dtype)
    frame["asked"] = pd.to_datetime([None, *["2025-01-01"] * 30])
    frame["score"] = pd.cut(range(31), 3)
    expected = run.model.evaluate(RECORDS)
    cleaned = frame.dropna(subset="answer")
    for data in [frame, cleaned, cleaned.to_dict("records")]:
        assert run.model.evaluate(data) == expected


def test_cells_are_the_text_that_they_print_as(model):
    frame = pd.DataFrame({"question": ["a", None], "share": np.array([0.1, np.inf], dtype="float32")})
    answered = model.generate_table(frame, max_tokens=1, set={"data.columns": {"user": "question"}})
    assert [(record["question"], record["share"]) for record in answered] == [("a", 0.1), (None, "inf")]
    labelled = datasets.Dataset.from_list([{"question": "a", "answer": "yes"}]).class_encode_column("answer")
    assert model.generate_table(labelled, max_tokens=1)[0]["answer"] == "yes"


def test_a_tilde_is_the_home_folder(monkeypatch):
    Path("home").mkdir()
    Path("sums.jsonl").rename("home/sums.jsonl")
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    mila.train(CONFIG, data="~/sums.jsonl", out="~/run").model.export("~/copy", format="mila")
    assert mila.load("~/copy").source == str(Path("home/copy").absolute()) and not Path("~").exists()


def test_a_run_on_records_in_memory_says_what_its_resume_needs():
    mila.train(CONFIG, data=RECORDS, out="run", stop_after=2)
    with pytest.raises(mila.Error, match="its records or their order differ"):
        mila.train(CONFIG, data=RECORDS[::-1], out="run", resume=True)
    with pytest.raises(mila.Error, match="give them again as `data`"):
        mila.train("run/config.json", out="run", resume=True)


def test_the_splits_of_a_data_set_keep_their_roles():
    parts = {"train": RECORDS[:20], "validation": RECORDS[20:25], "test": RECORDS[25:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    whole = mila.train(CONFIG, data=splits, out="whole")
    apart = mila.train(CONFIG, data=parts["train"], validation=parts["validation"], out="apart")
    assert weights("whole") == weights("apart") and whole.val_loss == apart.val_loss
    assert whole.model.evaluate(splits) == whole.model.evaluate(parts["test"])


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"data": []}, mila.Error, "`data` has no records"),
        ({"data": {"question": ["a"]}}, TypeError, "a list of dicts"),
        ({"data": [RECORDS[0], "b"]}, mila.Error, "`data`, record 2: it is a str"),
        ({"data": [{"text": b"a"}]}, mila.Error, "record 1: its `text` has a value of type bytes"),
        ({"data": [{"text": "\ud800"}]}, mila.Error, "`data`, record 1"),
        (
            {"data": pd.DataFrame([["a", "b"]], columns=["text", "text"])},
            mila.Error,
            "two columns named `text`",
        ),
        (
            {"data": [*RECORDS, {"messages": [{"role": "cat", "content": "a"}]}]},
            mila.Error,
            "`data`, record 31",
        ),
        ({"data": "none.csv"}, mila.Error, "none.csv"),
        ({"set": {"train.stepz": 1}}, mila.Error, "steps"),
        ({"set": ["train.steps=1"]}, TypeError, "must be a dict"),
        ({"stop_after": -1}, mila.Error, "stop_after"),
        ({"threads": 10**6}, mila.Error, "threads"),
        ({"callbacks": [3]}, TypeError, "must be a function"),
    ],
)
def test_bad_input_is_named_before_any_folder_is_made(arguments, kind, cause):
    with pytest.raises(kind) as raised:
        mila.train(CONFIG, **{"data": RECORDS, "out": "run"} | arguments)
    assert cause in str(raised.value) and "mila-" not in str(raised.value)
    assert not Path("run").exists()


def test_callbacks_see_each_line_of_the_log():
    seen = []
    mila.train(CONFIG, data=RECORDS, out="run", callbacks=[seen.append])
    logged = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert seen == logged and len(seen) == 12


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("stop", "kind"), [(interrupt, KeyboardInterrupt), (terminate, SystemExit), (fail, ZeroDivisionError)]
)
def test_whatever_stops_a_run_is_raised_once_it_is_saved(run, stop, kind, caplog):
    with pytest.raises(kind):
        mila.train(CONFIG, data=RECORDS, out="run", callbacks=[lambda step: step["step"] == 5 and stop()])
    assert "stopped after step 5, and saved" in caplog.text and "resume=True" in caplog.text
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    steps = []
    mila.train(
        CONFIG, data=RECORDS, out="run", resume=True, callbacks=[lambda step: steps.append(step["step"])]
    )
    assert steps == list(range(6, 13)) and weights("run") == weights(run.folder)


def test_a_callback_can_end_a_run():
    def enough(step):
        if step["step"] == 3:
            raise mila.StopTraining

    trained = mila.train(CONFIG, data=RECORDS, callbacks=[enough])
    assert (trained.steps, trained.interrupted, trained.folder.parent.name) == (3, True, "runs")


def test_another_thread_runs_while_a_run_does_and_its_ctrl_c_saves():
    """The run has no callback and would take hours, so the thread runs only if the GIL is released."""

    def interrupt_once_it_runs():
        while not Path("run/metrics.jsonl").exists() or not Path("run/metrics.jsonl").read_text():
            pass
        interrupt()

    threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        endless = {"train.steps": 10**7, "train.eval_every": 0}
        mila.train(CONFIG, data=RECORDS, out="run", set=endless, progress=False)
    assert mila.load("run").complete("1", max_tokens=1, ignore_eos=True)


def test_progress_shows_unless_it_is_turned_off(capsys):
    mila.train(CONFIG, data=RECORDS, progress=False)
    assert "training" not in capsys.readouterr().err
    mila.train(CONFIG, data=RECORDS)
    shown = capsys.readouterr()
    assert "12/12" in shown.err and "val_loss=" in shown.err and shown.out == ""


def test_the_command_has_its_statuses_and_saves_on_ctrl_c():
    assert subprocess.run([COMMAND, "nothing"], capture_output=True).returncode == 2
    assert (
        subprocess.run(
            [sys.executable, "-m", "mila", "eval", "a/b/c", "--data=x"], capture_output=True
        ).returncode
        == 1
    )
    line = [COMMAND, "train", "tiny.json", "--data=sums.jsonl", "--out=run", "--set=train.steps=10000000"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("step 1/"))
        process.send_signal(signal.SIGINT)
        said, errors = process.communicate()
    assert process.returncode == 130 and "and saved" in said and "Traceback" not in errors
