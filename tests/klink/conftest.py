import pytest
import torch

WORDS = "For a sensor of at the time This is , task heat speed fan flow walk run sit 1 2 3 4 5"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 32, "max_position_embeddings": 32, "vocab_size": 400}
CONFIGURATIONS = {
    "gpt2": {**SIZES, "max_position_embeddings": 32, "vocab_size": 400},
    "llama": {**TEXT, "num_key_value_heads": 1},
    "qwen2": {**TEXT, "num_key_value_heads": 1},
    "qwen3": {**TEXT, "num_key_value_heads": 1, "head_dim": 8},
    "bloom": {**SIZES, "vocab_size": 400},
    "bert": TEXT,
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 400,
    },
    "clip": {
        "text_config": TEXT,
        "vision_config": {**SIZES, "intermediate_size": 8, "image_size": 32},
    },
}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("klink_fast.knowledge.cache.cache_folder", lambda name: tmp_path / name)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(kind)` is the folder of a random language model that knows a few words."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([WORDS], min_frequency=1, show_progress=False)
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        if not (root / kind).exists():
            with torch.random.fork_rng(devices=[]):
                model = AutoModel.from_config(AutoConfig.for_model(kind, **CONFIGURATIONS[kind]))
            model.save_pretrained(root / kind)
            PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(root / kind)
        return root / kind

    return folder
