import pytest
from django.core.exceptions import ValidationError

from accounts.models import User
from llmflow.console.ui.pasted_names import MAX_NAMES, names_in

ONE, TWO = "member-1@example.org", "member-2@example.org"


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}",
        f" {ONE}, {TWO},",
        f"{ONE};{TWO};\n\n",
        f"{ONE} {TWO}",
        f"{ONE}\t{TWO}",
        f'\ufeffEmail\r\n"{ONE}"\r\n{TWO}\u00a0\u200b\r\n',
        f"- {ONE}\n2. mailto:{TWO}",
        f"One, Member <{ONE}>; Two, Member <{TWO}>",
        f'"One, Member" <{ONE}>, Member Two <{TWO}>',
        f"{ONE}, Member Two <{TWO}>",
        f"Member One <{ONE}>, {TWO}",
        f"{ONE}\n{TWO}\n{ONE.upper()}",
    ],
)
def test_a_list_is_read_however_it_was_pasted(text):
    assert names_in(text) == [ONE, TWO]


@pytest.mark.parametrize("wrong", ["Member Two", "a/b", "a<b", "x" * 129])
def test_what_is_no_name_is_pointed_out(db, wrong):
    with pytest.raises(ValidationError, match=wrong[:60]):
        names_in(f"{ONE}\n{wrong}")


def test_names_in_any_script_are_read_whole_and_once(db):
    User.objects.create(name="Ada King")
    names = ["o'neil@example.org", "Émile", "NORTH\\kay", "علی\u200cپور", "अनिल", "ada king", "山田", "李"]
    pasted = "\n".join(names[:-1]) + "\u3001李\nE\u0301MILE\n\u200dO'Neil@example.org\u200c"
    assert names_in(pasted) == names


@pytest.mark.parametrize("count", [0, MAX_NAMES + 1])
def test_the_number_of_names_is_bounded(count):
    with pytest.raises(ValidationError, match="from 1 to"):
        names_in(",".join(f"member-{number}" for number in range(count)))


def test_a_look_alike_is_not_dropped_as_a_repeat():
    assert names_in("weiß\nweiss") == ["weiß", "weiss"]
