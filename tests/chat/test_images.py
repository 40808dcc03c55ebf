"""An image's mark, on its way through templates."""

import pytest

from kopitiam_mlx.chat.images import image_mark
from kopitiam_mlx.chat.messages import Chat, Message
from kopitiam_mlx.chat.templates import Template

MARK = image_mark(0)
EACH_PART = (
    "{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}"
)


def rendered(body, content):
    source = "{% for message in messages %}{% if message.content is string %}: {{ message.content }}{% else %}BODY"
    template = Template(source.replace("BODY", body + "{% endif %}{% endfor %}"), {})
    return template.prompt(Chat(messages=[Message("user", content)])).text


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (EACH_PART.replace("IMAGE", "<image>"), f"see{MARK}why?"),
        (EACH_PART.replace("IMAGE", "{{ '\\n\\n<image>\\n\\n' }}"), f"see\n\n{MARK}\n\nwhy?"),
        (EACH_PART.replace("IMAGE", ""), f": see {MARK} why?"),
        ("{{ message.content }}", f": see {MARK} why?"),
    ],
    ids=["reads parts", "spaces them", "drops images", "prints lists"],
)
def test_a_mark_stands_where_the_template_would_put_an_image_or_else_in_the_text(body, wanted):
    assert rendered(body, f"see {MARK} why?") == wanted


def test_a_placeholder_in_the_users_own_text_is_kept():
    assert rendered(EACH_PART.replace("IMAGE", "[picture]"), f"[picture]{MARK}") == f"[picture]{MARK}"
