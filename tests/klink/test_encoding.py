import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from klink_fast.errors import InputError, UnavailableError
from klink_fast.knowledge import (
    build_knowledge,
    cache,
    encode,
    encoding,
    export_cache,
    import_cache,
    knowledge_graph,
    language_model,
)
from tests.klink.conftest import CONFIGURATIONS

TEXTS = [
    f"For task, a sensor of {name} at the {slot} time"
    for slot in (1, 2, 3)
    for name in ("heat", "fan speed", "fan", "heat flow at the fan")
] + ["This is task of walk", "This is task", "run"]


@pytest.fixture
def fake_hub(tiny_model, tmp_path, monkeypatch):
    """A Hub whose every model is the tiny GPT-2. It lists the revisions that were asked for."""
    asked, load = [], language_model._load

    def download(name, file, revision, **_):
        asked.append(revision)
        return str(tmp_path / "first-commit" / file)

    monkeypatch.setattr(language_model, "_ask_hub", lambda *_: "")
    monkeypatch.setattr(language_model.hub, "hf_hub_download", download)
    monkeypatch.setattr(language_model, "_load", lambda *_: load(tiny_model("gpt2"), {}, False))
    return asked


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_a_prompt_has_the_features_that_it_has_alone(tiny_model, kind, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    monkeypatch.setattr(language_model, "TREE_TOKENS", 20)
    monkeypatch.setattr(language_model, "BATCH_TOKENS", 30)
    folder = tiny_model(kind)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    model = model.text_model if kind == "clip" else model.encoder if kind == "t5" else model
    with torch.no_grad():
        alone = [model(tokenizer(t, return_tensors="pt").input_ids)[0][0] for t in TEXTS]
    torch.testing.assert_close(encode(TEXTS, folder), torch.stack([s.mean(0) for s in alone]))
    last = encode(TEXTS, folder, pooling="last")
    torch.testing.assert_close(last, torch.stack([s[-1] for s in alone]))


def test_every_model_that_shares_prefixes_is_tested():
    assert set(language_model.PREFIX_SHARING) < CONFIGURATIONS.keys()


def test_shared_prefixes_leave_about_two_tokens_a_prompt():
    tokens = [[*range(12), 100 + name, 7, 8, slot, 9] for slot in range(12) for name in range(50)]
    read = sum(arguments["input_ids"].numel() for _, arguments, _ in language_model._trees(tokens))
    assert read < 2.5 * len(tokens)


def test_a_warm_cache_needs_no_model_and_no_transformers(fake_hub, monkeypatch):
    state = torch.get_rng_state()
    cold = encode(TEXTS, "some/model")
    assert torch.equal(state, torch.get_rng_state())
    for module in ("transformers", "klink_fast.knowledge.language_model"):
        monkeypatch.setitem(sys.modules, module, None)
    assert torch.equal(encode(TEXTS[::-1] + TEXTS[:1], "some/model"), cold[[*range(14, -1, -1), 0]])


def test_the_key_is_model_revision_pooling_and_text(fake_hub):
    encode(["run"], "some/model")
    encode(["run"], "some/model@main")
    assert fake_hub == ["main"]
    encode(["run"], "other/model")
    encode(["run"], "some/model@v2")
    encode(["run"], "some/model", pooling="last")
    # The branch may have moved since: new prompts must come from the commit of the old ones.
    encode(["run", "walk"], "some/model")
    assert fake_hub == ["main", "main", "v2", "main", "first-commit"]


def test_features_of_two_commits_never_mix():
    source = cache.Source("some/model", "main", "mean")
    cache.store(cache.Shard(source, "old", ["a"], torch.zeros(1, 2)))
    cache.store(cache.Shard(source, "new", ["b", "c"], torch.ones(2, 2)))
    commit, found = cache.lookup(source, ["a", "b", "c"])
    assert (commit, sorted(found)) == ("new", ["b", "c"])


def test_new_weights_in_a_folder_are_noticed(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    before = encode(["run"], folder)
    weights = {key: -value for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert not torch.allclose(encode(["run"], folder), before)


def test_an_interrupted_or_damaged_cache_loses_only_a_shard(fake_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_PROMPTS", 5)
    read, original = [], language_model.LanguageModel.encode

    def stopped_once(self, tokens, *rest):
        read.append(len(tokens))
        if len(read) == 3:
            raise KeyboardInterrupt
        return original(self, tokens, *rest)

    monkeypatch.setattr(language_model.LanguageModel, "encode", stopped_once)
    with pytest.raises(KeyboardInterrupt):
        encode(TEXTS, "some/model")
    whole = encode(TEXTS, "some/model")
    assert len(read) == 4
    shard = next(tmp_path.rglob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert torch.equal(encode(TEXTS, "some/model"), whole)
    assert len(read) == 5


def test_a_cache_that_cannot_be_written_costs_only_a_warning(fake_hub, tmp_path):
    (tmp_path / "prompts").write_text("not a folder")
    with pytest.warns(UserWarning, match="cache cannot be written"):
        assert encode(["run"], "some/model").shape == (1, 16)


def test_an_export_serves_an_offline_machine(fake_hub, tmp_path):
    file = tmp_path / "features.safetensors"
    with pytest.raises(InputError, match="is empty"):
        export_cache(file)
    want = encode(TEXTS, "some/model")
    assert export_cache(file) == len(TEXTS)
    with pytest.raises(InputError, match="exists already"):
        export_cache(file)
    shutil.rmtree(tmp_path / "prompts")
    assert import_cache(file) == len(TEXTS)
    assert torch.equal(encode(TEXTS, "some/model"), want)
    assert len(fake_hub) == 1
    file.write_bytes(file.read_bytes()[:100])
    for path in (file, tmp_path / "absent"):
        with pytest.raises(InputError, match="not a whole export"):
            import_cache(path)


def test_a_prompt_past_the_context_is_refused(tiny_model):
    assert encode([" run" * 32], tiny_model("gpt2")).isfinite().all()
    with pytest.raises(InputError, match=r"33 tokens.*1 to 32"):
        encode([" run" * 33], tiny_model("gpt2"))


def test_an_unreachable_hub_is_tried_once(monkeypatch):
    tries = []

    def refuse(url, **_):
        tries.append(url)
        raise ConnectionError("no route")

    monkeypatch.setattr(language_model.hub, "get_hf_file_metadata", refuse)
    with pytest.raises(
        UnavailableError, match=r"'some/model' cannot be loaded.*no route.*export_cache"
    ):
        encode(["run"], "some/model")
    assert len(tries) == 1


def pickle_the_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def ask_for_own_code(folder):
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["wpe.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def drop_the_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickle_the_weights, "no file named model.safetensors"),
        (ask_for_own_code, "custom code"),
        (drop_a_weight, "lack wpe.weight"),
        (drop_the_tokenizer, "cannot be loaded: .*tokenizer"),
    ],
)
def test_an_unsafe_or_partial_model_is_refused(tiny_model, tmp_path, spoil, message):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    spoil(folder)
    with pytest.raises(UnavailableError, match=message):
        encode(["run"], folder)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        encode(["run"], str(tmp_path / "absent"))


@pytest.mark.hub
def test_gpt2_relates_sensors_of_one_kind():
    names = ["inlet temperature", "outlet temperature", "fan speed", "core speed"]
    try:
        knowledge = build_knowledge("engine wear", names, ["low", "high"], 2)
    except UnavailableError as error:
        pytest.skip(str(error))
    edges = knowledge_graph(knowledge.sensors)[0].fill_diagonal_(-1)
    assert edges.argmax(1).tolist() == [1, 0, 3, 2]
