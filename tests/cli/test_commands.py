"""The commands, called in this process on small files."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from klink_fast import KLinkClassifier, TodyNetRegressor, load
from klink_fast.cli.options import keywords
from klink_fast.estimators.runs import Origin
from klink_fast.knowledge.cache import Shard, Source, lookup, store
from tests.estimators.support import easy

SMALL = "--epochs 2 --members 1 --device cpu"
SMALL += " --backbone-option widths=4,4 --backbone-option kernel_sizes=3,3"
TRAIN = f"train train.npz {SMALL}"


@pytest.fixture(autouse=True)
def _files(cli):
    for name, seed in (("train.npz", 0), ("test.npz", 1)):
        X, y = easy(seed=seed)
        np.savez(name, X=X, y=y)


def read_json(path):
    return json.loads(Path(path).read_text())


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


def rows(text):
    return list(csv.reader(io.StringIO(text)))


def log(steps=60):
    """Two machines' logs, whose `wear` counts up."""
    time = np.arange(steps) % (steps // 2)
    noise = np.random.default_rng(0).normal(size=(2, steps))
    sensors = {"heat": time + noise[0], "hum": noise[1]}
    return pd.DataFrame({"machine": np.arange(steps) * 2 // steps, **sensors, "wear": time})


def test_help_imports_nothing_heavy():
    code = (
        "import atexit, sys; from klink_fast.cli import main;"
        "heavy = {'torch', 'numpy', 'pandas', 'sklearn'};"
        "atexit.register(lambda: print('loaded', heavy & sys.modules.keys()));"
        "main(['train', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Usage" in done.stdout
    assert done.stdout.endswith("loaded set()\n")


def test_train_evaluate_and_predict_agree(cli, monkeypatch):
    printed = cli(f"{TRAIN} --test test.npz --out run").stdout
    metrics, (X, y) = read_json("run/metrics.json"), easy(seed=1)
    assert (metrics["accuracy"], metrics["split"]) == (load("run").score(X, y), "test")
    assert f"accuracy {metrics['accuracy']:.4f}" in printed
    assert json.loads(cli("evaluate run test.npz --json").stdout)["macro_f1"] == metrics["macro_f1"]
    assert "On 24 cases: accuracy" in cli("evaluate run test.npz").stdout

    header, *body = rows(cli("predict run test.npz --probabilities").stdout)
    assert header == ["case", "prediction", "p_Walk fast", "p_rest"]
    assert [row[1] for row in body] == load("run").predict(X).tolist()
    np.testing.assert_allclose(np.array(body)[:, 2:].astype(float), load("run").predict_proba(X))

    monkeypatch.chdir("run")
    np.testing.assert_array_equal(Origin.of_run(".").read()[1].X, X)


def test_the_test_file_never_reaches_the_weights(cli):
    X, y = easy(seed=2)
    np.savez("other.npz", X=X * 5, y=np.roll(y, 1))
    cli(f"{TRAIN} --test test.npz --out first")
    cli(f"{TRAIN} --test other.npz --out second")
    assert "Give --test" in cli(f"{TRAIN} --out third").stdout
    assert weights("first") == weights("second") == weights("third")
    assert read_json("third/metrics.json")["split"] == "train"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--test [bold]tset.npz", "[bold]tset.npz"),
        ("--test narrow.npz", "X has 2 sensors"),
        ("--test foreign.npz", "none of the training labels"),
        ("--model lstm", "'todynet' or 'klink'"),
        ("--backbone hagcn", "--backbone needs --model klink"),
        ("--ablation no-edge", "needs --model klink"),
        ("--ablation no-luck", "must be one of no-graph"),
        ("--ablation no-graph --ablation static-graph", "conflicts"),
        ("--backbone-option slots", "NAME=VALUE"),
        ("--backbone-option slots=many", "slots"),
        ("--seeds 0", "--seeds is 0"),
        ("--regression", "give --classification"),
        ("--description missing.toml", "missing.toml"),
    ],
)
def test_a_mistake_is_one_message_and_costs_no_run(cli, flags, message):
    X, y = easy()
    np.savez("narrow.npz", X=X[:, :2], y=y)
    np.savez("foreign.npz", X=X, y=np.arange(24) % 2)
    error = cli(f"{TRAIN} --out run {flags}", status=1).stderr
    assert message in error
    assert error.startswith("Error: ")
    assert error.count("\n") == 1
    assert not Path("run").exists()


def test_a_run_is_replaced_only_when_asked(cli):
    cli(f"{TRAIN} --out run")
    first = weights("run")
    assert "already holds a run" in cli(f"{TRAIN} --out run --seed 1", status=1).stderr
    assert "seed was 0" in cli(f"{TRAIN} --out run --seed 1 --resume", status=1).stderr
    cli(f"{TRAIN} --out run --resume")
    assert weights("run") == first
    cli(f"{TRAIN} --out run --seed 1 --overwrite")
    assert weights("run") != first

    load("run").save("model")
    assert "already holds a run" in cli(f"{TRAIN} --out model --resume", status=1).stderr
    Path("project").mkdir()
    Path("project/config.json").write_text("{}")
    cli(f"{TRAIN} --out project --overwrite", status=1)
    assert [path.name for path in Path("project").iterdir()] == ["config.json"]


def test_several_seeds_are_the_runs_that_each_would_be_alone(cli):
    assert "Over 2 seeds" in cli(f"{TRAIN} --seed 3 --seeds 2 --members 2 --out both").stdout
    assert "weights of epoch 2:" in cli(f"{TRAIN} --seed 4 --members 2 --out alone").stdout
    assert weights("both/seed-4") == weights("alone") != weights("both")
    each = [read_json(f"{run}/metrics.json")["accuracy"] for run in ("both", "alone")]
    assert read_json("both/metrics.json")["seeds"]["mean"]["accuracy"] == np.mean(each)


def test_klink_with_a_description_and_ablations(cli):
    words = 'task = "gait"\nsensors = ["hip", "knee", "toe"]'
    Path("words.toml").write_text(words)
    flags = "--model klink --backbone todynet --ablation random-vectors --ablation no-pooling"
    cli(f"{TRAIN} {flags} --description words.toml --recipe-option noise=0.1 --out run")
    model = load("run")
    settings = model.settings_
    assert isinstance(model, KLinkClassifier)
    assert (settings["task"], settings["sensor_texts"]) == ("gait", ["hip", "knee", "toe"])
    assert settings["alignment"]["prompts"] == "random"
    assert (settings["backbone_options"]["pooling"], settings["training"]["noise"]) == (False, 0.1)


def test_a_language_model_that_is_not_there_is_one_message(cli):
    Path("empty").mkdir()
    line = "train train.npz --model klink --text-encoder ./empty --out run"
    assert "empty" in cli(line, status=1).stderr.splitlines()[-1]


def test_many_whole_numbers_are_not_guessed_to_be_classes(cli):
    np.savez("train.npz", X=easy()[0], y=np.arange(24))
    assert "--regression or --classification" in cli(f"{TRAIN} --out run", status=1).stderr
    cli(f"{TRAIN} --regression --out run")
    assert isinstance(load("run"), TodyNetRegressor)


def test_a_table_is_read_at_prediction_as_it_was_in_training(cli):
    log().to_csv("log.csv", index=False)
    line = f"train log.csv {SMALL} --label wear --group machine --window 8 --step 1 --out run"
    printed = cli(line).stdout
    assert "label: 'wear'; group: 'machine'; sensors: 'heat', 'hum'" in printed
    assert "Score" not in printed + cli("evaluate run log.csv").stdout
    assert isinstance(load("run"), TodyNetRegressor)
    assert {"rmse", "score"} <= read_json("run/metrics.json").keys()

    log()[["hum", "machine", "heat"]].to_csv("new.csv", index=False, sep=";", decimal=",")
    want = cli("predict run log.csv").stdout
    assert [row[2] for row in rows(want)] == ["group"] + ["0"] * 23 + ["1"] * 23
    for _ in range(2):
        cli("predict run new.csv --out out/p.csv")
        assert Path("out/p.csv").read_text() == want
    assert "not a predictions file" in cli("predict run new.csv --out new.csv", status=1).stderr
    assert "needs a classifier" in cli("predict run new.csv --probabilities", status=1).stderr
    assert "no labels" in cli("evaluate run new.csv", status=1).stderr


@pytest.mark.parametrize(
    ("label", "cell"),
    [("=1+1", "'=1+1"), ("@home", "'@home"), ("-1", "-1"), ('a, "b"\nc',) * 2, ("a\r=1",) * 2],
)
def test_labels_stay_text_in_a_spreadsheet(cli, label, cell):
    np.savez("train.npz", X=easy(cases=4)[0], y=[label] * 4)
    assert "nothing to learn" in cli(f"{TRAIN} --out run").stderr
    assert rows(cli("predict run train.npz").stdout)[1] == ["0", cell]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("t,a,state\n0,1,u\n1,2,v\n", "with --label 'state' or"),
        ("t,a\n0,1\n1,2\n0,3\n", "or --time none to keep"),
        ("t;a\n0;1,234\n", 'Give --decimal "," if'),
        ("t,a\n0,1\n1,time=3\n2,3\n", "has 'time=3' in"),
    ],
)
def test_advice_names_flags_and_not_keywords(cli, text, advice):
    Path("log.csv").write_text(text)
    assert advice in cli("train log.csv --out run", status=1).stderr


def test_option_values_are_read_as_people_type_them():
    typed = ["a=False", "b=none", "c=1e-3", "d=(3, 5)", "e=[[2,1]]", "kernel-sizes=3,", "f=None"]
    want = {"a": False, "b": "none", "c": 1e-3, "d": [3, 5], "e": [[2, 1]], "kernel_sizes": [3]}
    assert keywords("--flag", typed) == want | {"f": None}


def test_export_writes_onnx_and_spares_other_files(cli):
    onnx = pytest.importorskip("onnx")
    cli(f"{TRAIN} --out run")
    assert "not an .onnx file" in cli("export run train.npz", status=1).stderr
    cli("export run out/model.onnx")
    onnx.checker.check_model("out/model.onnx")


def test_todynets_own_flags_and_folders(cli):
    folder = Path("../data/UCR/Mine")
    folder.mkdir(parents=True)
    for part, seed in (("train", 0), ("valid", 1)):
        torch.save(torch.tensor(easy(seed=seed)[0])[:, None].double(), folder / f"X_{part}.pt")
        torch.save(torch.arange(24.0).double() % 2, folder / f"y_{part}.pt")
    line = (
        "todynet -a dyGCN2d -d Mine --num_layers 2 --groups 3 --pool_ratio 0.1 --kern_size 5,3 "
        "--in_dim 4 --hidden_dim 9 --out_dim 6 -j 0 --epochs 3 -b 8 --val-batch-size 8 --lr 1e-3 "
        "--wd 0 --seed 7 --gpu 0 --use_benchmark --tag t"
    )
    printed = cli(line).stdout
    model = load("runs/t_gpu0_dyGCN2d_Mine")
    options, curve = model.settings_["backbone_options"], model.history_["watch_accuracy"]
    assert (options["widths"], options["convolution"], options["slots"]) == ([4, 6], "gcn", 3)
    assert f"weights of epoch 3: accuracy {curve.iloc[-1]:.4f}" in printed
    assert f"best test epoch: accuracy {curve.max():.4f}" in printed
    assert f"accuracy {curve.iloc[-1]:.4f}" in cli(f"{line} -e").stdout
    assert "one for each of --num_layers" in cli(f"{line} --num_layers 3", status=1).stderr


def test_prompts_travel_to_another_cache(cli, monkeypatch):
    source = Source("some/model", "main", "mean")
    monkeypatch.setenv("KLINK_FAST_CACHE", "online")
    store(Shard(source, "revision", ["a prompt"], torch.ones(1, 4)))
    assert "Wrote 1 prompts" in cli("export-prompts prompts.safetensors").stdout
    monkeypatch.setenv("KLINK_FAST_CACHE", "offline")
    cli("import-prompts prompts.safetensors")
    assert list(lookup(source, ["a prompt"])[1]) == ["a prompt"]


def test_doctor_says_why_a_backend_does_not_run(cli, monkeypatch):
    monkeypatch.setattr(
        "klink_fast.estimators.diagnosis.extension_obstacle", lambda device: "no compiler [here]"
    )
    lines = [" ".join(line.split()) for line in cli("doctor").stdout.splitlines()]
    assert "C++ extension no no compiler [here]" in lines
    assert any(line.startswith("Triton kernels") for line in lines)


@pytest.mark.hub
def test_the_demo_runs_twice(cli):
    first = cli("demo --epochs 15", status=None)
    if first.exit_code and "gpt2" in first.stderr:
        pytest.skip(first.stderr)
    assert read_json("runs/demo/metrics.json")["accuracy"] > 0.5
    assert load("runs/demo").knowledge_ is not None
    assert "runs/demo-2" in cli("demo --epochs 1").stdout


def test_cmapss_gives_a_prediction_for_every_test_engine(cli, real_data):
    files = [real_data / f"CMAPSS/{part}_FD002.txt.xz" for part in ("train", "test")]
    small = "--epochs 1 --device cpu --backbone-option widths=2, --backbone-option kernel_sizes=3,"
    printed = cli(f"train {small} --step 50 --out run", files[0], "--test", files[1]).stdout
    assert "Score" in printed
    assert read_json("run/metrics.json")["cases"] == 259
    assert len(rows(cli("predict run", files[1]).stdout)) == 1 + 259
