import json
import math
import re
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from support import models, smollm, vocabularies

import graphpdl as gp
from graphpdl.cli import common
from graphpdl.models import tokenizer


@pytest.fixture
def folder(tmp_path):
    """A tiny model, whose token 7 is the word w7."""
    vocabularies.words(models.tiny(tmp_path))
    return tmp_path


@pytest.fixture
def generate(cli):
    def run(*arguments, status=0):
        found, out, err = cli("generate", *arguments)
        assert found == status, err
        return out, err

    return run


@pytest.mark.slow
def test_smollm2_knows_the_capital_of_france(generate):
    out, err = generate(smollm.MODEL, "--prompt", "What is the capital of France?", "--device=cpu")
    assert out == "The capital of France is Paris.\n"
    assert "8 new tokens at" in err


def test_streamed_text_and_json_say_the_same(generate, folder, device):
    options = (folder, "--device", device, "--max-new-tokens=9", "--max-context=512")
    out, err = generate(*options, "--prompt", "w1 w2")
    found = json.loads(generate(*options, "--prompt", "w1 w2", "--json")[0])
    [ids] = gp.Decoder.from_pretrained(folder, max_context=512, device=device).generate([[1, 2]], 9)
    text = "".join(f" w{token}" for token in ids)
    assert found["answers"] == [{"prompt": "w1 w2", "text": text, "ids": ids, "stopped": False}]
    assert out == text + "\n"
    assert "Cut off at --max-new-tokens 9" in err
    on_gpu = device.type == "cuda"
    assert ("of the read ceiling" in err) == bool(found["ceiling_share"]) == on_gpu
    assert not gp.get_pdl()


def answers(generate, folder, *options):
    found = generate(folder, "--device=cpu", "--max-new-tokens=6", "--json", *options)
    return json.loads(found[0])["answers"]


@pytest.mark.parametrize("saved", [b"w1\nw2", b"\xef\xbb\xbfw1\r\nw2"])
def test_a_prompt_in_a_file_is_answered_as_one_in_an_argument(generate, folder, saved):
    (path := folder / "prompt.txt").write_bytes(saved)
    found = answers(generate, folder, "--prompt-file", path, "--prompt", "w3")
    assert found == answers(generate, folder, "--prompt", "w3", "--prompt", "w1\nw2")


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        ("w1".encode("utf-16"), "not UTF-8"),
        ("w1".encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_a_prompt_file_that_holds_no_text_is_refused(generate, folder, saved, words):
    if saved is not None:
        (folder / "prompt.txt").write_bytes(saved)
    assert words in generate(folder, "--prompt-file", folder / "prompt.txt", status=2)[1]
    assert "give --prompt" in generate(folder, status=2)[1]


def test_prefill_shows_progress_which_ends_before_the_first_word(generate, folder, monkeypatch):
    @contextmanager
    def progress(description):
        yield lambda done, total: print(f"{description} {done}/{total}")
        print(f"{description} ends")

    monkeypatch.setattr(common, "progress", progress)
    options = (folder, "--device=cpu", "--max-new-tokens=1", "--kv-cache=fp8")
    out, err = generate(*options, "--prompt", " ".join(["w1"] * 300))
    *_, start, middle, end, closed, answer = out.splitlines()
    assert [start, middle, end] == [f"Prefill {done}/300" for done in (0, 256, 300)]
    assert (closed, answer.strip()[0]) == ("Prefill ends", "w")
    assert "1 new tokens at" in err


def test_a_stop_string_across_tokens_ends_only_its_own_answer(generate, folder):
    prompts = ("--prompt=w1 w2", "--prompt=w3")
    first, second = answers(generate, folder, *prompts)
    a, b, c = (f" w{token}" for token in first["ids"][:3])
    options = (folder, "--device=cpu", "--max-new-tokens=6", f"--stop={b[2:]}{c[:-1]}")
    assert generate(*options, *prompts)[0] == f"> w1 w2\n{a} w\n\n> w3\n{second['text']}\n"
    out, err = generate(*options, prompts[0])
    assert out == f"{a} w\n"
    assert err.startswith("3 new tokens")


@pytest.mark.parametrize("named_by", ["eos_token", "--stop"])
def test_a_special_token_ends_an_answer(generate, folder, named_by):
    [whole] = answers(generate, folder, "--prompt=w1 w2")
    first, end = whole["ids"][:2]
    key = "eos_token" if named_by == "eos_token" else "pad_token"
    vocabularies.words(folder, **{key: f"w{end}"})
    stop = [f"--stop=w{end}"] * (named_by == "--stop")
    [cut] = answers(generate, folder, "--prompt=w1 w2", *stop)
    assert cut == {"prompt": "w1 w2", "text": f" w{first}", "ids": [first, end], "stopped": True}
    assert (
        "give that token alone" in generate(folder, "--prompt=w1", f"--stop=w{end} w1", status=2)[1]
    )


def test_special_tokens_are_shown_on_request(generate, folder):
    [whole] = answers(generate, folder, "--prompt=w1 w2")
    word = f"w{whole['ids'][1]}"
    vocabularies.words(folder, pad_token=word)
    assert word not in answers(generate, folder, "--prompt=w1 w2")[0]["text"].split()
    assert answers(generate, folder, "--prompt=w1 w2", "--special-tokens") == [whole]


def test_the_tokenizer_is_opened_once(generate, folder, monkeypatch):
    vocabularies.words(folder, eos_token="w7")
    monkeypatch.setattr(tokenizer, "open_tokenizer", opener := Mock(wraps=tokenizer.open_tokenizer))
    answers(generate, folder, "--prompt=w1")
    assert opener.call_count == 1


@pytest.mark.parametrize("value", ["false", "False"])
def test_a_template_variable_reaches_the_prompt(generate, folder, value):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} w9 {{ last }}{% endif %}"
    vocabularies.words(folder, chat_template=template)
    given = (f"--template-var=enable_thinking={value}", "--template-var=last=w4")
    [chat] = answers(generate, folder, "--prompt=w1", *given)
    [plain] = answers(generate, folder, "--prompt=w1 w9 w4", "--no-chat")
    assert (chat["ids"], " " + chat["text"]) == (plain["ids"], plain["text"])


@pytest.mark.parametrize("more", [[], ["--prompt=w1\x07"]])
def test_control_characters_do_not_reach_the_terminal(generate, folder, more):
    file = folder / "tokenizer.json"
    file.write_text(re.sub(r'"w(\d\d+)"', r'"\\u001b[2J\1"', file.read_text()))
    out, _ = generate(folder, "--device=cpu", "--max-new-tokens=4", "--prompt=w1", *more)
    assert r"\x1b[2J" in out
    assert out.replace("\n", "").isprintable()


def test_a_nan_weight_is_an_error_and_no_answer(generate, folder):
    models.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][3].fill_(math.nan))
    out, err = generate(folder, "--device=cpu", "--prompt=w1", status=2)
    assert not out
    assert "weight 'head_gain' holds NaN" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt=w1 w2", "--max-context=100"], "pass --max-context 258"),
        (["--prompt="], "has no tokens"),
        (["--prompt=w1", "--system=w2"], "needs a chat template"),
        (["--prompt=w1", "--template-var=a=1"], "--template-var needs a chat template"),
        (["--prompt=w1", "--stop="], "--stop is empty"),
        (["--prompt=w1", "--revision=v2"], "is a folder, which has no revision 'v2'"),
        (["--prompt=w1", "--precision=int3"], "precision is 'int3'"),
    ],
)
def test_bad_input_is_one_message(generate, folder, options, message):
    out, err = generate(folder, *options, status=2)
    assert not out
    assert message in err
