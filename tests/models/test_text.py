import json
import shutil

import pytest
from support import smollm
from transformers import AutoTokenizer

from graphpdl.errors import PipelineError
from graphpdl.models.text import Codec

CHAT = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": " é <b> 🙂"}]
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
  {% if not message.content %}{% continue %}{% endif %}
  {%- generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ strftime_now("%Y") | length }}
{% if add_generation_prompt %}{{ eos_token }}{% endif %}
"""


@pytest.fixture
def folder(tmp_path):
    for file in smollm.whole().glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


@pytest.mark.parametrize("where", ["as published", "file", "list"])
def test_a_chat_has_the_tokens_that_transformers_gives_it(folder, where):
    if where == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    if where == "list":
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        named = {"other": "no", "default": TEMPLATE}
        settings["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Codec(folder).encode_chat(CHAT) == AutoTokenizer.from_pretrained(
        folder
    ).apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_that_fails_or_changes_its_input_is_one_error(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(PipelineError, match=message):
        Codec(folder).encode_chat(CHAT)


def test_streamed_text_never_splits_a_character(folder):
    codec, text = Codec(folder), "naïve 東京 🦜"
    ids, stream, cut = codec.encode(text), codec.stream(), codec.stream()
    assert "".join(map(stream.add, ids)) == text
    assert stream.rest() == ""
    assert "".join(map(cut.add, ids[:-1])) + cut.rest() == codec.decode(ids[:-1])
