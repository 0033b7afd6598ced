import pytest
import torch

from klink_fast.errors import InputError
from klink_fast.models.hiercorrpool import HierCorrPool
from tests.backbones.renamed import renamed_oracle

KEYS = {
    r"Time_Preprocessing\.conv_block(\d)": lambda found: f"encoder.{int(found[1]) - 1}",
    r"gc1": "poolings.0",
    r"Message_Passing\.theta\.0": "message",
    r"Graph_Clustering\.dimension_mapping": "summary",
    r"Graph_Clustering\.matrix": "assignment",
    r"fc_0": "head",
    r"fc_1": "output",
}


def test_gives_the_authors_numbers():
    model = HierCorrPool(5, 20, 1, patch_length=4, hidden_dim=2, clusters=[3], leaky_output=True)
    renamed_oracle("hiercorrpool", KEYS).check(model)


@pytest.mark.parametrize(
    ("shape", "options", "weights"),
    [
        ((14, 50, 1), {}, 1_836_033),
        ((14, 60, 1), {"clusters": (10, 6)}, 1_910_429),
        ((9, 128, 6), {"patch_length": 8, "hidden_dim": 8, "clusters": (4,)}, 544_346),
        ((10, 3000, 5), {"patch_length": 10, "clusters": (2,)}, 8_857_613),
    ],
)
def test_the_authors_settings_have_their_sizes(shape, options, weights):
    with torch.device("meta"):
        model = HierCorrPool(*shape, **options)
    assert sum(p.numel() for p in model.parameters()) == weights


def test_a_negative_output_is_not_squashed():
    model = HierCorrPool(2, 8, 1, clusters=(3, 2, 1))
    torch.nn.init.constant_(model.output.bias, -50)
    assert (model(torch.randn(2, 2, 8)) < -40).all()


def test_refuses_a_thousand_sensors_before_allocating():
    with pytest.raises(InputError, match=r"8,1\d\d,\d{3},\d{3} weights.*'fcstgnn', 'todynet'"):
        HierCorrPool(963, 144, 7)
    with torch.device("meta"):
        assert HierCorrPool(160, 144, 7).num_sensors == 160


@pytest.mark.parametrize("options", [{"clusters": ()}, {"clusters": 6}, {"embedding_dim": 7}])
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        HierCorrPool(3, 50, 1, **options)
