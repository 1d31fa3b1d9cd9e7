import json

import pytest
from support import models, smollm
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import graphpdl as gp


@pytest.fixture
def folder(tmp_path):
    """A tiny model, whose token 7 is the word w7."""
    tokenizer = Tokenizer(WordLevel({f"w{i}": i for i in range(models.VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.save(str(models.tiny(tmp_path) / "tokenizer.json"))
    return tmp_path


@pytest.fixture
def generate(cli):
    def run(*arguments, status=0):
        found, out, err = cli("generate", *arguments)
        assert found == status, err
        return out, err

    return run


def test_smollm2_knows_the_capital_of_france(generate):
    out, err = generate(smollm.MODEL, "--prompt", "What is the capital of France?", "--device=cpu")
    assert out == "The capital of France is Paris.\n"
    assert "8 new tokens at" in err


def test_streamed_text_and_json_say_the_same(generate, folder, device):
    options = (folder, "--device", device, "--max-new-tokens=9", "--max-context=512")
    out, err = generate(*options, "--prompt", "w1 w2")
    found = json.loads(generate(*options, "--prompt", "w1 w2", "--json")[0])
    [ids] = gp.Decoder.from_pretrained(folder, max_context=512, device=device).generate([[1, 2]], 9)
    text = " ".join(f"w{token}" for token in ids)
    assert found["answers"] == [{"prompt": "w1 w2", "text": text, "ids": ids, "stopped": False}]
    assert out == text + "\n"
    assert "Cut off at --max-new-tokens 9" in err
    on_gpu = device.type == "cuda"
    assert ("of the read ceiling" in err) == bool(found["ceiling_share"]) == on_gpu
    assert not gp.get_pdl()


def test_a_batch_prints_each_answer_up_to_its_stop_token(generate, folder):
    options = (folder, "--device=cpu", "--max-new-tokens=4", "--prompt=w1 w2", "--prompt=w3")
    first, second = (a["text"] for a in json.loads(generate(*options, "--json")[0])["answers"])
    kept, stop = first.split()[:2]
    out, _ = generate(*options, "--stop", stop)
    assert out == f"> w1 w2\n{kept}\n\n> w3\n{second}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt=w1 w2", "--max-context=100"], "pass --max-context 258"),
        (["--prompt="], "has no tokens"),
        (["--prompt=w1", "--system=w2"], "needs a chat template"),
        (["--prompt=w1", "--stop=w2 w3"], "is 2 tokens"),
        (["--prompt=w1", "--precision=int4"], "precision is 'int4'"),
    ],
)
def test_bad_input_is_one_message(generate, folder, options, message):
    out, err = generate(folder, *options, status=2)
    assert not out
    assert message in err
