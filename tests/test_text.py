import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

from retina_lib.data.tasks import SCREENING_TASKS, output_names
from retina_lib.errors import InputError, Unavailable
from retina_lib.models import text
from retina_lib.models.text import BERT, DESCRIPTIONS, class_embeddings, describe, embed

OUTPUTS = output_names(SCREENING_TASKS)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny untrained BERT: its folder, and the model."""
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "pale", "dark", "scar"]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    config = BertConfig(
        vocab_size=8,
        hidden_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=64,
    )
    model = BertModel(config).eval()
    model.save_pretrained(folder)
    return str(folder), model


def test_built_in_descriptions_need_no_encoder():
    assert list(DESCRIPTIONS) == OUTPUTS
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "from retina_lib.models.text import *\n"
        "assert class_embeddings(list(DESCRIPTIONS), BERT).shape == (11, 768)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_class_is_the_mean_of_its_texts_unit_token_means(encoder):
    folder, model = encoder
    with torch.no_grad():
        pale_scar, dark, scar = (
            F.normalize(model(torch.tensor([ids])).last_hidden_state.mean(1))[0]
            for ids in ([2, 5, 7, 3], [2, 6, 3], [2, 7, 3])
        )
    state = torch.get_rng_state()
    rows = class_embeddings(["amd", "scar"], folder, {"amd": ["pale scar", "dark"]})
    assert_close(rows, torch.stack([(pale_scar + dark) / 2, scar]))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_cache_is_keyed_by_encoder_and_exact_text(monkeypatch, tmp_path):
    monkeypatch.setenv("RETINA_CACHE", str(tmp_path))
    asked = []

    def encode(texts, encoder):
        asked.append((encoder, *texts))
        return list(torch.rand(len(texts), 768))

    monkeypatch.setattr(text, "encode_texts", encode)
    first = embed(["glaucoma", "../青光眼", "../青光眼"], BERT)
    assert_close(embed(["../青光眼", "Glaucoma"], BERT)[0], first[1])
    embed(["glaucoma"], "another")
    assert asked == [(BERT, "../青光眼"), (BERT, "Glaucoma"), ("another", "glaucoma")]


def test_the_packaged_file_is_what_write_packaged_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(
        text, "encode_texts", lambda texts, encoder: [embed([t], encoder)[0] for t in texts]
    )
    text.write_packaged(path=tmp_path / "new.safetensors")
    assert_close(load_file(tmp_path / "new.safetensors"), load_file(text.PACKAGED))


@pytest.mark.usefixtures("encoder")
def test_an_encoder_that_cannot_be_had_is_not_replaced(tmp_path):
    with pytest.raises(Unavailable, match="text_encoder"):
        class_embeddings(["amd"], str(tmp_path))


def test_a_long_description_is_refused_not_cut(encoder):
    with pytest.raises(InputError, match="over 64 tokens"):
        embed(["pale " * 70], encoder[0])


@pytest.mark.parametrize("own", [{"amdd": "drusen"}, {"amd": [3]}, {"amd": " "}, {"amd": None}])
def test_bad_descriptions_are_refused(own):
    with pytest.raises(InputError, match="'amd'"):
        describe(["amd"], own)


def test_centring_and_the_random_control():
    raw, centred = (class_embeddings(OUTPUTS, BERT, centre=centre) for centre in (False, True))
    assert_close(centred.norm(dim=1), torch.ones(11))
    assert_close(F.cosine_similarity(centred, raw - raw.mean(0)), torch.ones(11))
    assert_close(class_embeddings(["normal"], BERT, centre=True), raw[:1])
    assert_close(class_embeddings(OUTPUTS, "random"), class_embeddings(OUTPUTS, "random"))
